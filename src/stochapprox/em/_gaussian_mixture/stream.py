"""What a stream's new batch shows about the columns that the earlier ones could not."""

import numpy as np

from stochapprox._arguments import Array
from stochapprox.em._gaussian_mixture.collapse import CONSTANT
from stochapprox.em._gaussian_mixture.columns import ColumnRanges, largest_steps
from stochapprox.em._gaussian_mixture.objective import MixtureObjective
from stochapprox.em._gaussian_mixture.parameters import Components, diagonal, diagonals
from stochapprox.em._gaussian_mixture.sources import Source


def adapted(
    components: Components, objective: MixtureObjective, batch: Source, ranges: ColumnRanges
) -> tuple[Components, Array]:
    """The components to go on from, and the new R.

    R falls where the batch has finer steps. A column that was constant until now gets its first
    step, and the same width in every component: at their floors, it alone would assign the rows.
    """
    floor = objective.floor
    rounding = largest_steps(batch, np.sqrt(components.pooled_variances())) ** 2 / 12
    if objective.spherical:
        return components, np.minimum(floor, rounding.min())
    mean = components.weights @ components.means
    reach = np.maximum(ranges.maxima - mean, mean - ranges.minima).clip(0)
    width = reach**2 / 12
    was_constant = diagonals(components.total_covariance()) < CONSTANT * floor
    starts_to_vary = was_constant & (width > CONSTANT * floor)
    added = diagonal(width * starts_to_vary, components.has_matrices)
    widened = components._replace(covariances=components.covariances + added)
    return widened, np.minimum(np.where(starts_to_vary, width, floor), rounding)
