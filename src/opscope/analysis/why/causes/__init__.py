"""Follows the offending finite element back from the origin, until something explains it."""
