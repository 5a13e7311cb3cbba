"""Decoding, the picture store, duplicates and map files."""
