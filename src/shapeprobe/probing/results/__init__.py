"""The result records of ``scan`` and ``explain``."""
