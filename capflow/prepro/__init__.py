"""Stand-ins for ImageCaptioning.pytorch's preparation scripts."""
