"""Loading a network and its preprocessors from a checkpoint."""
