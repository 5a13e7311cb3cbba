"""Makes an image-caption dataset ready for training, and keeps it so."""
