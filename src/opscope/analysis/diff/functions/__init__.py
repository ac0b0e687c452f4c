"""Recognises well-known functions and their options, whether a run has one as a single op or spells it out."""
