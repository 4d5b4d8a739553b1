"""Render a dataset's frames, contact sheets and sequences."""
