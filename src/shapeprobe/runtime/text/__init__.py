"""Tokenization and chat rendering."""
