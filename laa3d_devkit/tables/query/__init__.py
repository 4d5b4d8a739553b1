"""Selections, record tables, samples and trajectories."""
