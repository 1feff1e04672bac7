"""The one sampler of subjects' random effects.

SAEM, Newton's method, the standard errors, the likelihood and a new subject's estimates all take
their draws from `sampler`. It is an importance sampler, whose `proposals` carry the points of
`nodes`, and are placed by a `search` for `modes`. `transport` takes `draws` to other estimates.
"""
