"""Check an estimator's arguments, and settle those left to "auto"."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from numbers import Integral
from typing import Any

import numpy as np

from stochapprox._arguments import Array, finite_array, number, one_of, whole_number
from stochapprox.em._gaussian_mixture import attributes, start
from stochapprox.em._gaussian_mixture.columns import ColumnRanges
from stochapprox.em._gaussian_mixture.fitting import FitOptions
from stochapprox.em._gaussian_mixture.parameters import (
    COVARIANCE_TYPES,
    MATRIX_TYPES,
    covariance_shape,
    stacked,
)
from stochapprox.em._gaussian_mixture.sources import Source

AUTO_LIMIT = 20  # the most components that "auto" tries
_FEWER_NUMBERS = 'Use covariance_type="diag", or fewer columns, such as the leading ones of a PCA'
_MAX_MATRIX_NUMBERS = 200_000_000
_MATRIX_COPIES = 12  # about how many a fit holds at once
_DEFAULT_TOLERANCE = 1e-3  # scikit-learn's
_TIGHTEST_TOLERANCE = 1e-10  # still well above the rounding of a mean log-likelihood
_ROW_OVERHEAD = 100  # operations for a row and a component, beside the d² of its covariance
_COSTLY_ITERATION = 3e7  # operations, at which the goal would be 1: it falls as their cube
_MIN_BATCH = 3000  # rows: enough for even a small component's covariance
_BATCH_PER_MEAN = 5  # rows for each of the K·d coordinates of the means
_MIN_BATCHES_IN_DATA = 10  # with fewer, a round of batches costs more than a full pass
_BATCHES_IN_DATA = 24  # so that a round of batches costs half a pass,
_MAX_FIRST_BATCH = 50_000  # or less, on very large data
_WEIGHT_SUM_TOLERANCE = 1e-5  # lets through weights that were rounded, as to float32


def _is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def sizes(n_components: Any, rows: float = math.inf) -> Sequence[int]:
    """The numbers of components to try, in increasing order."""
    if _is_auto(n_components):
        return range(1, int(min(AUTO_LIMIT, max(rows // 2, 1))) + 1)
    if isinstance(n_components, range) and n_components:  # which may be too long to list
        increasing = n_components if n_components.step > 0 else n_components[::-1]
        whole_number("n_components", increasing[0])
        return increasing
    if isinstance(n_components, tuple) and len(n_components) == 2:
        raise ValueError(
            f"n_components={n_components} could mean two sizes or all between them: give a list, "
            "or a range"
        )
    given = n_components if chooses_size(n_components) else [n_components]
    if not len(given) or not all(isinstance(each, Integral) for each in given):
        raise ValueError(
            f'n_components must be an int, "auto", or a range or list of ints, not {n_components!r}'
        )
    return sorted({whole_number("n_components", each) for each in given})


def chooses_size(n_components: Any) -> bool:
    return isinstance(n_components, range | list | tuple) or (
        _is_auto(n_components) or np.ndim(n_components) == 1
    )


def check(mixture: Any) -> None:
    sizes(mixture.n_components)
    for name, least in {"max_iter": 0, "n_init": 1, "verbose_interval": 1}.items():
        whole_number(name, getattr(mixture, name), least)
    for name in ("weights_init", "means_init", "precisions_init"):
        if chooses_size(mixture.n_components) and getattr(mixture, name) is not None:
            raise ValueError(f"{name} is a start of one size, so n_components must be an int")
    if mixture.batch_size is not None:
        whole_number("batch_size", mixture.batch_size)
    for name in ("tol", "reg_covar"):
        if not _is_auto(getattr(mixture, name)):
            number(name, getattr(mixture, name), "[0, inf)")
    one_of("covariance_type", mixture.covariance_type, COVARIANCE_TYPES)
    one_of("init_params", mixture.init_params, start.METHODS)
    one_of("method", mixture.method, ("auto", "exact", "minibatch", "spider"))


def check_shape(covariance_type: str, components: int, source: Source) -> None:
    if source.count < max(components, 2):
        raise ValueError(
            f"a fit needs at least 2 rows, and one for each of the {components} "
            f"components, but X has n_samples = {source.count}"
        )
    numbers = components * source.features**2
    if covariance_type in MATRIX_TYPES and numbers > _MAX_MATRIX_NUMBERS:
        raise ValueError(
            f"{_describe_matrices(components, source.features)}, and the limit is components × "
            f"columns² = {_MAX_MATRIX_NUMBERS:,}. {_FEWER_NUMBERS}"
        )


@contextmanager
def naming_memory(mixture: Any, components: int, source: Source) -> Iterator[None]:
    """Within the limit, a machine may still lack the memory."""
    try:
        yield
    except MemoryError as error:
        if mixture.covariance_type not in MATRIX_TYPES:
            raise
        message = f"{_describe_matrices(components, source.features)}. {_FEWER_NUMBERS}"
        raise MemoryError(message) from error


def _describe_matrices(components: int, features: int) -> str:
    gigabytes = _MATRIX_COPIES * 8 * components * features**2 / 1e9
    return (
        f"covariance matrices for {components} components on {features:,} columns need about "
        f"{gigabytes:.1f} GB of memory during a fit"
    )


def check_columns(mixture: Any, source: Source, ranges: ColumnRanges) -> None:
    all_missing = ranges.minima > ranges.maxima
    if all_missing.any():
        names = getattr(mixture, "feature_names_in_", range(source.features))
        name = names[all_missing.argmax()]
        raise ValueError(f"column {name!r} of X has only missing values: drop it")


def variance_floor(mixture: Any, features: int) -> Array | None:
    """None leaves it to the columns' resolution."""
    return None if _is_auto(mixture.reg_covar) else np.full(features, float(mixture.reg_covar))


def fit_options(mixture: Any, source: Source, components: int) -> FitOptions:
    batch_size = mixture.batch_size or max(
        _MIN_BATCH, _BATCH_PER_MEAN * components * source.features, source.least_batch
    )
    method = mixture.method
    if method == "auto":
        large = source.count >= _MIN_BATCHES_IN_DATA * batch_size
        method = "minibatch" if large and components > 1 else "exact"
    if mixture.batch_size is None:  # smaller batches would only add noise to a searched start
        batch_size = max(batch_size, min(source.count // _BATCHES_IN_DATA, _MAX_FIRST_BATCH))
    tolerance = _DEFAULT_TOLERANCE if _is_auto(mixture.tol) else mixture.tol
    goal = tolerance
    if _is_auto(mixture.tol) and method == "exact":
        goal = _affordable_tolerance(source, components)
    return FitOptions(method, int(batch_size), tolerance, goal, int(mixture.max_iter))


def _affordable_tolerance(source: Source, components: int) -> float:
    """Where an iteration costs next to nothing, there is no reason to stop short of EM's answer."""
    operations = source.count * components * (source.features**2 + _ROW_OVERHEAD)
    tolerance = (operations / _COSTLY_ITERATION) ** 3
    return float(np.clip(tolerance, _TIGHTEST_TOLERANCE, _DEFAULT_TOLERANCE))


def given_start(mixture: Any, features: int) -> dict[str, Array]:
    """Whichever of the weights, means and covariances the user chose."""
    components = mixture.n_components
    shapes = {
        "weights": (components,),
        "means": (components, features),
        "precisions": covariance_shape(mixture.covariance_type, components, features),
    }
    given = {}
    for name, shape in shapes.items():
        value = getattr(mixture, f"{name}_init")
        if value is None:
            continue
        given[name] = np.array(finite_array(f"{name}_init", value), order="C")
        if given[name].shape != shape:
            raise ValueError(f"{name}_init must have shape {shape}, not {given[name].shape}")
    if "weights" in given:
        weights = given["weights"]
        if weights.min() < 0 or abs(weights.sum() - 1) > _WEIGHT_SUM_TOLERANCE:
            raise ValueError("weights_init must not be negative, and must add up to 1")
    if "precisions" in given:
        form, precisions = mixture.covariance_type, given.pop("precisions")
        stack = stacked(form, precisions, components, features)
        given["covariances"] = attributes.inverse("precisions_init", stack)
    return given
