"""The tables that a dataset is made of: their columns, their shards and their tokens."""
