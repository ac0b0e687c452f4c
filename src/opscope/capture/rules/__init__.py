"""The decisions about a non-finite value that all frameworks share. Nothing here imports a framework."""
