"""Nonlinear mixed-effects models.

Subject i has latent values φᵢ ~ N(Cᵢβ, Ω) on their link scale, and responses yᵢⱼ that scatter
around the model's predictions from φᵢ. In the code, β is `effects`, φ is `latent`, the lower
triangular Λ with ΛΛᵀ = Ω is `cholesky`, and the outcomes' own parameters are `errors`.

A user declares a `model`, whose predictions follow the `protocol` and whose responses follow
`outcomes`. A `study` binds those to a table, and a `population` evaluates them for many draws.
`sampling` makes the draws, and `estimation` runs the stages in `fitting` on them.
"""
