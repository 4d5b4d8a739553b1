"""MonoDETR and MonoDGP: depth-guided transformers that decode learned object queries into boxes."""
