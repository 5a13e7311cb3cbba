"""COCO files: their index, its queries, merging and drawing."""
