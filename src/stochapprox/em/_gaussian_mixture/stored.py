"""A pickle holds the estimator's attributes as plain data, and a version.

Releases 0.1 and 0.2 wrote no version. Their fits had no prior and made no allowance for rounding,
so they open as fits of the plain likelihood, with their `reg_covar_` as its floor.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture import attributes
from stochapprox.em._gaussian_mixture.collapse import flat_directions
from stochapprox.em._gaussian_mixture.m_step import ROUNDING_MARGIN
from stochapprox.em._gaussian_mixture.parameters import Components

VERSION = 3
# Release 0.2 saw a spike where a component's variance was below the first of these many floors, and
# the data's was above the second.
_AT_FLOOR, _SPIKE = 4, 1e4


def saved(kept: Mapping[str, Any]) -> dict[str, Any]:
    state = {**kept, "_version": VERSION}
    if "scores_" in state:  # one version of pandas cannot open another's tables
        state["scores_"] = state["scores_"].to_dict("tight")
    return state


def opened(stored: Mapping[str, Any]) -> dict[str, Any]:
    state = dict(stored)
    version = state.pop("_version", None)
    if version is None:
        return _from_unversioned(state)
    if version > VERSION:
        raise ValueError(
            f"this mixture was stored in format {version}, and this release reads up to {VERSION}: "
            "upgrade stochapprox"
        )
    if "scores_" in state:
        state["scores_"] = pd.DataFrame.from_dict(state["scores_"], "tight")
    return state


def for_criteria(state: Mapping[str, Any], components: Components) -> Components:
    """The mixture that `bic` and `aic` score."""
    if "_criterion_covariances" not in state or attributes.edited(state):
        return components
    return components._replace(covariances=np.array(state["_criterion_covariances"]))


def _from_unversioned(state: dict[str, Any]) -> dict[str, Any]:
    if "covariances_" in state:  # it counted, whatever the other two held
        state["_checksums"] = attributes.checksums(state)
    if np.any(state.get("collapsed_", False)):
        components = attributes.read(state, state["_form"])
        added = _widening(components, state["reg_covar_"])
        if state["_form"] == "spherical":
            added = added.mean(axis=2, keepdims=True)
        state["_criterion_covariances"] = components.covariances + added
    return state


def _widening(components: Components, floor: Array) -> Array:
    """In release 0.2's `bic` and `aic`, a spike was as wide as the data."""
    covariances, total = components.covariances, components.total_covariance()
    if not components.has_matrices:
        return np.where((covariances < _AT_FLOOR * floor) & (total > _SPIKE * floor), total, 0.0)
    added = np.zeros_like(covariances)
    for k, covariance in enumerate(covariances):
        floors = floor + ROUNDING_MARGIN * covariance.diagonal()
        flat = flat_directions(covariance, np.diag(floors), _AT_FLOOR)
        variances, axes = np.linalg.eigh(flat.T @ total @ flat)
        axes = floors[:, None] * flat @ axes
        added[k] = (axes * np.where(variances > _SPIKE, variances, 0.0)) @ axes.T
    return added * (1 + ROUNDING_MARGIN * np.eye(len(floor)))
