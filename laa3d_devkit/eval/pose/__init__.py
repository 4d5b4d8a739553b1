"""6-DoF pose metrics."""
