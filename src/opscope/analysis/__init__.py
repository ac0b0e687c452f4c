"""Plain functions from a recording to typed results."""
