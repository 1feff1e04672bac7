"""Between `Components` and the estimator's attributes, any of which may have been set by hand.

Three attributes describe the covariances. A fit keeps a checksum of each, and those that have since
changed are the ones that count.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.exceptions import NotFittedError

from stochapprox._arguments import Array, finite_array
from stochapprox.em._gaussian_mixture.e_step import Gaussians
from stochapprox.em._gaussian_mixture.m_step import CollapseError, factorise
from stochapprox.em._gaussian_mixture.objective import MixtureObjective
from stochapprox.em._gaussian_mixture.parameters import (
    Components,
    covariance_shape,
    diagonals,
    outer,
    stacked,
    unstacked,
)

_SHAPES = ("covariances_", "precisions_cholesky_", "precisions_")
_ROUNDED = 1e-4  # relative: lets through values that were computed in float32


def density(components: Components, any_missing: bool = True) -> Gaussians:
    """The mixture itself, with no term of the objective."""
    zeros = np.zeros(components.means.shape[1])
    return factorise(components, MixtureObjective.plain("diag", zeros, zeros), any_missing)[0]


def _inverse_root(stack: Array) -> Array:
    """The upper triangle U with UUᵀ = Σ⁻¹, which is scikit-learn's convention."""
    count, height, features = stack.shape
    factors = density(Components(np.ones(count), np.zeros((count, features)), stack), False)
    if height == 1:
        return factors.inverse_scales[:, None]
    return factors.whiteners[:, :features, :features].mT


def _squared(roots: Array) -> Array:
    return roots @ roots.mT if roots.shape[1] > 1 else roots**2


def _agree(first: Array, second: Array) -> bool:
    scales = outer(np.sqrt(abs(diagonals(first))), first.shape[1] > 1)
    return bool((abs(first - second) <= _ROUNDED * scales).all())


def _check_symmetric(name: str, stack: Array) -> None:
    if stack.shape[1] > 1 and not _agree(stack, stack.mT):
        raise ValueError(f"{name} must be symmetric and positive definite")


def inverse(name: str, stack: Array) -> Array:
    """Of covariances or precisions that the user gave under that name."""
    _check_symmetric(name, stack)
    try:
        return np.broadcast_to(_squared(_inverse_root(stack)), stack.shape).copy()
    except CollapseError:
        raise ValueError(f"{name} must be symmetric and positive definite") from None


def checksums(state: Mapping[str, Any]) -> dict[str, int]:
    present = [name for name in _SHAPES if name in state]
    return {name: zlib.crc32(np.ascontiguousarray(state[name], "<f8").data) for name in present}


def edited(state: Mapping[str, Any]) -> list[str]:
    """The names of the covariances' attributes that are not as a fit left them."""
    fitted = state.get("_checksums", {})
    return [name for name, checksum in checksums(state).items() if checksum != fitted.get(name)]


def of(components: Components, form: str) -> dict[str, Any]:
    """Raises `CollapseError` if a covariance is singular."""
    roots = _inverse_root(components.covariances)
    stacks = components.covariances, roots, _squared(roots)
    shapes = {name: unstacked(form, stack) for name, stack in zip(_SHAPES, stacks, strict=True)}
    fitted = {"weights_": components.weights, "means_": components.means}
    return fitted | shapes | {"_checksums": checksums(shapes)}


def read(state: Mapping[str, Any], form: str) -> Components:
    """The kernels do not check their indices, so every shape is checked here."""
    changed = edited(state)
    names = changed or [name for name in _SHAPES if name in state][:1]
    if not names or "weights_" not in state:
        raise NotFittedError(f"fit the mixture, or set weights_, means_ and one of {_SHAPES}")
    means = np.array(finite_array("means_", state["means_"]), order="C")
    if means.ndim != 2:
        raise ValueError(f"means_ must have two axes, not shape {means.shape}")

    def checked(name: str, shape: tuple[int, ...]) -> Array:
        value = finite_array(name, state[name])
        if value.shape != shape:
            raise ValueError(f"{name} must have shape {shape} to match means_, not {value.shape}")
        return value

    weights = checked("weights_", means.shape[:1]).copy()
    if weights.min() < 0:
        raise ValueError("weights_ must not be negative")
    candidates = []
    for name in names:
        stack = stacked(form, checked(name, covariance_shape(form, *means.shape)), *means.shape)
        if name == "precisions_cholesky_":
            stack = inverse(f"the square of {name}", _squared(stack))
        elif name == "precisions_":
            stack = inverse(name, stack)
        elif changed:
            inverse(name, stack)  # only to check it
        candidates.append(stack)
    if not all(_agree(candidates[0], other) for other in candidates[1:]):
        raise ValueError(
            f"{' and '.join(names)} were set by hand, and disagree: make them agree, or delete all "
            "but one"
        )
    return Components(weights, means, candidates[0])


def variance_floor(value: Any, features: int) -> Array:
    floor = finite_array("reg_covar_", value)
    if floor.shape not in ((), (features,)) or floor.min() < 0:
        raise ValueError(f"reg_covar_ must be one variance, or one for each of {features} columns")
    return np.full(features, floor)
