"""Sequence-level monitors: fitting, evaluation and live scoring."""
