"""Parse user-supplied tables into typed columns."""
