"""The on-disk dataset: manifest, Arrow tables and edit journal."""
