"""The schema, its records, storage on disk, selections, the writer, checks and the box table."""
