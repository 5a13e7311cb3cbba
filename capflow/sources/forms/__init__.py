"""One small reader for each form of caption file."""
