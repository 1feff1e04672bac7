"""The step inside the backward pass, and its options."""
