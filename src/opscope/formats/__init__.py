"""Reads and writes the files of other tools. It imports no framework."""
