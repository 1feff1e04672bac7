"""What a run remembers of its draws, in memory that does not grow with the steps."""
