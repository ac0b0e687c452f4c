"""Guard mode for PyTorch: tape each step without looking at values, check once, and trace a replay if that trips."""
