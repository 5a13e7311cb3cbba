"""Users' inputs: a reader for each form of caption file, and where each picture's bytes are."""
