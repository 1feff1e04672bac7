"""Plan once: check everything, sort the parameters into launches, and confirm that each step."""
