"""Which records enter a version: exclusions, corrections, the user's rules, filters, copies, and signs of junk."""
