"""What both modes do with the code that `torch.compile` makes."""
