"""Label a video from a flight log."""
