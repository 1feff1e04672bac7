"""Confidence intervals from the path of the iterates alone, by random scaling.

For n iterates z with mean z̄, let V = n⁻²·Σⱼ(Σᵢ≤ⱼ(zᵢ − z̄))². Then (z̄ − root)/√(V/n) tends to
B(1)/√∫(B(t) − tB(1))²dt for a Brownian motion B, whatever the problem.

References
----------
S. Lee, Y. Liao, M. H. Seo and Y. Shin (2022), "Fast and Robust Online Inference with Stochastic
Gradient Descent via Random Scaling", AAAI.
"""

import math
from functools import cache

_LARGEST_QUANTILE = 100.0  # the probability beyond it is below the rounding of 1 − level


@cache
def critical_value(level: float) -> float:
    """The quantile of that ratio's magnitude.

    Craig's form of the normal tail and the bridge's Laplace transform give the probability
    beyond q as (2/π)∫√(u / sinh u)dθ over (0, π/2), with u = q / sin θ.
    """
    from scipy.integrate import quad
    from scipy.optimize import brentq

    def integrand(angle: float, quantile: float) -> float:
        u = quantile / math.sin(angle)
        return math.sqrt(2 * u * math.exp(-u) / -math.expm1(-2 * u))  # sinh u itself overflows

    def excess_tail(quantile: float) -> float:
        if quantile == 0:
            return level
        integral, _ = quad(integrand, 0, math.pi / 2, args=(quantile,), epsabs=0, epsrel=1e-12)
        return 2 / math.pi * integral - (1 - level)

    return float(brentq(excess_tail, 0, _LARGEST_QUANTILE, xtol=1e-14))
