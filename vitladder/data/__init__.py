"""Data sets as uint8 tensors, and their training and evaluation splits."""
