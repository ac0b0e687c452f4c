"""What NumPy and pandas show of a non-finite value before any tensor holds it."""
