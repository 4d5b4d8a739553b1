"""Aircraft and camera motion, which determine a sequence's labels."""
