"""Shared analysis code: datasets, the shape search, confound tests and fitted readers."""
