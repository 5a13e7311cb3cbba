"""Published versions: their manifests, publishing, checking and comparing."""
