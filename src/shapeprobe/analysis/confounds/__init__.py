"""Tests of whether a probe predicts its concept or a correlated variable."""
