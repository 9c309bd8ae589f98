"""Worked studies, built on the public API alone."""
