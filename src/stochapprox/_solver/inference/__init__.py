"""What a run has shown: the estimate, its interval and the verdict."""
