"""The top: starts code under capture, stops it on harm, and has a fresh process say why."""
