"""Arithmetic alone, once for each back end. `backends.Backend` lists what each one offers."""
