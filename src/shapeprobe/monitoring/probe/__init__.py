"""``SequenceProbe`` and its solver."""
