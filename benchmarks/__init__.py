"""Comparisons with the tools that capflow replaces. Run them all with `python -m benchmarks`."""
