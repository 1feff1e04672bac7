"""The one sampler of subjects' random effects.

SAEM, Newton's method, the standard errors, the likelihood and a new subject's estimates all take
their draws from `sampler`. It is an importance sampler, whose `proposals` are placed by `modes` and
carry the quasi-random points of `nodes`. `transport` takes draws from one estimate to the next.
"""
