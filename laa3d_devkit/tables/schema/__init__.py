"""Column declarations and record classes."""
