"""Patching, alignment search, steering, erasure and response generation."""
