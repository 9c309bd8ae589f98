"""Batched text generation under edits."""
