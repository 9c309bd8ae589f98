"""Modular addition: a small network, its training, and the study of its circles."""
