"""Compares a model with its port by their values, since the two have neither code nor ops in common."""
