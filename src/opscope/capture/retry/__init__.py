"""Saves the failing step, and puts it back in a later run. This part imports no framework."""
