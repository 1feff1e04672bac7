"""What each parameter of a model is, and how it is read as matrices."""
