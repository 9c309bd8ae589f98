"""Activations, labels and a split as tensors, with each site divided into folds."""
