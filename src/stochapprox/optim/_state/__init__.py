"""What the optimizer keeps for each parameter, and its stored form."""
