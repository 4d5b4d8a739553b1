"""LAA3D's original pickle layout."""
