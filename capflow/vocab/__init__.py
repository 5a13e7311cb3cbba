"""Vocabularies, label encoding and the label file."""
