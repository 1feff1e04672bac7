"""The stages of a fit: its `start`, then `saem`, then `newton`, and last its `uncertainty`.

The middle two both step by the `derivatives` of the log-likelihood.
"""
