"""What the adapters of frameworks with immutable arrays share. Values are looked at on the host, with NumPy."""
