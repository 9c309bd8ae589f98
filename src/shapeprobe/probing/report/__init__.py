"""Sentences, figures and pages for findings."""
