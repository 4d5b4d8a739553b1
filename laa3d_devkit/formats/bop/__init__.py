"""The BOP format."""
