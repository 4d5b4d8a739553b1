"""Recipes and their settings sections."""
