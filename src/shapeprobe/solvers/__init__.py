"""Whitening, logistic and ridge regression, MLPs, L-BFGS and statistical tests, on tensors."""
