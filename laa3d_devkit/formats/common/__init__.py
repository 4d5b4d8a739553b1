"""Parsing and column helpers shared by the formats."""
