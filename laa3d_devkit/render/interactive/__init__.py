"""Interactive viewers: the notebook browser and Rerun."""
