"""Finds credentials, and masks them. It runs in the training process too, so it imports only the standard library."""
