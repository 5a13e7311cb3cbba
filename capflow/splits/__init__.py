"""Which image belongs to which split."""
