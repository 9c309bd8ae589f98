"""Readers of table formats and published dataset layouts."""
