"""The flattened COCO index: flattening, queries and drawing."""
