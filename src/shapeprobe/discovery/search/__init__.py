"""The unsupervised search, on tensors."""
