"""Unsupervised discovery of a site's variables and structures."""
