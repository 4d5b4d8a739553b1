"""Build an unlabeled dataset from videos and images."""
