"""A run that cannot fit in memory is refused before it starts."""

import math

from stochapprox._solver.oracles import Layout
from stochapprox._solver.records.running_sums import ROWS
from stochapprox._solver.records.thinned_path import ThinnedPath
from stochapprox._solver.search.local_model import monomials_for
from stochapprox._solver.search.trust_region import MOST_PROBES
from stochapprox._solver.search.tuning import MAX_MATRIX_UNKNOWNS

MAX_BYTES = 8 * 2**30
_SEGMENTS = 4  # of running sums at once
_OTHER_ARRAYS = 60  # of x's size, for the step and the summary
_TUNER_ARRAYS = 40
_REGRESSIONS = 6  # arrays of a regression's size, at once
_MATRICES = 24  # of size², for the moments, the gain and its revision
_KEPT_FOR_ONE_UNKNOWN = 2500  # the first steps, and the fit through them


def check_memory(layout: Layout, automatic: bool, modelled: int = 0) -> None:
    """`modelled` is the number of unknowns in the model of a trust region."""
    replicates, size = layout.rows
    each = _bytes_of_one_run(size, automatic)
    if modelled:
        each += 8 * _REGRESSIONS * 4 * MOST_PROBES * (len(monomials_for(modelled)) + modelled + 4)
    if each * replicates <= MAX_BYTES:
        return
    if each > MAX_BYTES:
        raise ValueError(
            f"{size:,} unknowns {_beyond_the_limit(each)}: use at most "
            f"{MAX_BYTES * size // each:,}, or for a network's weights, stochapprox.optim"
        )
    raise ValueError(
        f"{replicates:,} replicates of {size:,} unknowns {_beyond_the_limit(each * replicates)}: "
        f"run at most {MAX_BYTES // each:,} at a time, each group with its own seed"
    )


def _bytes_of_one_run(size: int, automatic: bool) -> int:
    numbers = size * (_SEGMENTS * ROWS + _OTHER_ARRAYS)
    if ThinnedPath.serves(size):
        numbers += size * ThinnedPath.most_kept(size) * 3 // 2  # while its moves are being joined
    if automatic:
        numbers += size * _TUNER_ARRAYS
        if size <= MAX_MATRIX_UNKNOWNS:
            numbers += size**2 * _MATRICES
        if size == 1:
            numbers += _KEPT_FOR_ONE_UNKNOWN
    return 8 * numbers


def _beyond_the_limit(needed: int) -> str:
    gibibytes = math.ceil(10 * needed / 2**30) / 10  # upward, so that it never reads as the limit
    return f"need about {gibibytes:,.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB"
