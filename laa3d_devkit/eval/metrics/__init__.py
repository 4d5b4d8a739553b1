"""Task-independent metric classes, breakdowns and bootstrap intervals."""
