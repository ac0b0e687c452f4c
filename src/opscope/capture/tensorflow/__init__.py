"""Capture for TensorFlow and Keras."""
