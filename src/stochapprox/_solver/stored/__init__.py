"""Runs and steppers in pickles and files, which every later release must open."""
