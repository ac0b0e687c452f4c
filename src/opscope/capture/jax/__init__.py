"""Capture for JAX."""
