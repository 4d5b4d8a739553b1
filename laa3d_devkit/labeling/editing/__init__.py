"""Editing state and geometry of a labeling session."""
