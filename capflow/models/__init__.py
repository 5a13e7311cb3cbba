"""Pretrained models: features, embeddings, and the copies and wrong captions that they show."""
