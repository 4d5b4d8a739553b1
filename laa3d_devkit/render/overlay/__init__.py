"""Draw boxes, labels, insets and a legend on one image."""
