"""Match results to ground truth."""
