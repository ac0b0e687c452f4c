"""Writes a script that runs the op of a fault alone. It needs no framework, and trusts nothing in the recording."""
