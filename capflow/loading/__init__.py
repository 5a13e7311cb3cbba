"""What training code reads: datasets, sampling and loaders."""
