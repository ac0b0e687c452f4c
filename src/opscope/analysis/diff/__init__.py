"""Compares two runs: aligns their ops, finds the first at which they part, and explains it."""
