"""Gaussian mixtures. Throughout, there are n rows, d features and K components.

- `objective` says what is maximised, and `e_step` and `m_step` are EM's two steps for it. The
  E-step's kernels are in `tiles` and `missing`.
- `estimator` is the interface. `settings` checks its arguments, `tables` its data, and `attributes`
  and `stored` what it keeps. `fitter` runs one `fit`.
- `search` finds a start for each size by `splits` and `merges`, which run `trials` on the rows that
  `sample` draws and `columns` describes. `start` makes scikit-learn's random starts.
- `fitting` iterates from there on all the rows of one of the `sources`, through `field`.
"""
