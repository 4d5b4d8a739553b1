"""Load, check and filter ground truth and results for evaluation."""
