"""Trajectory forecasting metrics."""
