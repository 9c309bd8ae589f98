"""Training a chosen shape into a network."""
