"""Format-independent export steps: serialization, staging and sidecars."""
