"""Test scores, and the evidence that is reported with a verdict."""
