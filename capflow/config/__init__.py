"""A dataset's settings, and `capflow.toml`, where they are kept."""
