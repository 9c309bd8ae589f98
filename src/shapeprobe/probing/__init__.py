"""``scan`` and ``explain``: classify how each site represents each concept."""
