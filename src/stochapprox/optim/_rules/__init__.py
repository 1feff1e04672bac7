"""A file for each rule, with its formula, its state and its passes. `choice` lists them."""
