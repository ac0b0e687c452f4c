"""Hooks in the user's process: one adapter for each framework, and what the adapters share."""
