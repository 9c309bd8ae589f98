"""Configuration, errors, devices, random state, atomic writes and parallelism."""
