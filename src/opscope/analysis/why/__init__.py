"""Explains a fault: the verdict, the op to blame, and the mechanism in words."""
