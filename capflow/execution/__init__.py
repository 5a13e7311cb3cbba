"""Where work runs, and how its results are kept: the executor, the cache and the database."""
