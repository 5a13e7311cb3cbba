"""The `capflow` command."""
