"""Minimising from values with few unknowns: a local model in a trust region.

The search goes in rounds. Each evaluates probes around the centre, tries the centre against the
best point so far, fits the model to all the probes nearby, and moves the centre. So x stands still
for some steps, and then takes a Newton step.

References
----------
S. Shashaani, F. S. Hashemi and R. Pasupathy (2018), "ASTRO-DF: A Class of Adaptive Sampling
Trust-Region Algorithms for Derivative-Free Stochastic Optimization", SIAM Journal on Optimization
28(4), for a model in a trust region whose moves must be confirmed.
"""

import copy
import math
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from stochapprox._arguments import Array
from stochapprox._solver.box import Flags, times
from stochapprox._solver.objective import Objective, ValuesState
from stochapprox._solver.search import local_model
from stochapprox._solver.search.incumbent import Incumbent
from stochapprox._solver.search.local_model import LocalModel, Regression
from stochapprox._solver.search.next_region import next_region
from stochapprox._solver.search.probes import BEND, Probes
from stochapprox._solver.search.region import Region, length
from stochapprox._solver.search.scales import scales_of, shows_scale

MAX_MODEL_UNKNOWNS = 15  # the fit's cost grows as their sixth power
MOST_PROBES = 160
WINDOW = 2.2  # radii
_ROUNDS = 40  # a round adds this part to the evaluations so far
_UNKNOWNS_A_PROBE = 10  # in the shortest round, besides the probe with the trial
_MOST = 4  # probes in a round. A longer round repeats them
_FIRST_RADIUS = 0.15  # of each coordinate's scale, in a typical probe
_INNER_RADII = 0.15, 0.65
_TOWARDS_A_BOUND = 0.7  # the most of the way there that a probe goes
_CLEARLY_WORSE = 3  # standard errors, at which the search goes back
_PATIENCE = 200  # evaluations without a sign of f, before the region outgrows a scale of 1


class TrustRegion:
    """The search among the coordinates that the bounds leave free.

    Attributes
    ----------
    points : ndarray, shape (replicates, probes, 4, size)
        Of this round. The first probe's inner pair is the centre and the incumbent.
    """

    def __init__(self, x0: Array, lower: Array, upper: Array, rng: Generator) -> None:
        replicates, size = x0.shape
        scales = scales_of(x0[0], lower, upper)
        finest = np.where(x0[0] != 0, np.minimum(abs(x0[0]), scales), scales) / 1000
        axes = np.diag(scales * min(_FIRST_RADIUS * size**0.5, 0.5))
        self.region = Region(x0, np.tile(axes, (replicates, 1, 1)), scales, finest, lower, upper)
        self.patience = _PATIENCE * np.where(shows_scale(x0[0]), 4, 1) + 20 * size
        self.probes = Probes.none(replicates, size)
        self.incumbent = Incumbent(x0, _CLEARLY_WORSE)
        self.paired_noise = np.full((replicates, 1), np.inf)
        self.evaluations = 0
        self._plan_round(rng)

    def _plan_round(self, rng: Generator) -> None:
        region = self.region
        replicates, size = region.centre.shape
        wanted = max(self.evaluations // (4 * _ROUNDS), 1 + math.ceil(size / _UNKNOWNS_A_PROBE))
        count = min(wanted, _MOST)
        self.repeats = wanted // count
        # Orthogonal directions tell more than independent ones.
        normal = rng.standard_normal(
            (replicates, -(-2 * count // size), size, min(2 * count, size))
        )
        directions = np.linalg.qr(normal)[0].mT.reshape(replicates, -1, size)[:, : 2 * count]
        offsets = (directions @ region.axes.mT).reshape(replicates, count, 2, 1, size)
        offsets[:, :, 1] *= rng.uniform(*_INNER_RADII, (replicates, count, 1, 1))
        offsets = (offsets * [[1], [-1]]).reshape(replicates, count, 4, size)
        centre = region.centre[:, None, None]
        reach = (_TOWARDS_A_BOUND * (side - centre) for side in (region.lower, region.upper))
        self.points = centre + np.clip(offsets, *reach)
        self.points[:, 0, 2], self.points[:, 0, 3] = region.centre, self.incumbent.point
        self.sweep = np.zeros((replicates, 4 * count))
        self.means, self.scatters = np.zeros((2, *self.sweep.shape))
        self.sweeps = self.position = 0

    @property
    def next_pair(self) -> Array:
        """Of shape (replicates, 2, size)."""
        probe, first = divmod(self.position, 4)
        return self.points[:, probe, first : first + 2]

    def add(self, values: Array, rng: Generator) -> None:
        """Take the values at that pair."""
        self.sweep[:, self.position : self.position + 2] = values
        self.position += 2
        self.evaluations += 2
        if self.position < self.sweep.shape[1]:
            return
        self.position = 0
        self.sweeps += 1
        # A replicate that has failed must not stop the linear algebra of the others.
        sweep = np.where(np.isnan(self.sweep), 0, self.sweep)
        gaps = sweep - self.means
        self.means = self.means + gaps / self.sweeps
        self.scatters = self.scatters + gaps * (sweep - self.means)
        if self.sweeps == self.repeats:
            self._move(self._close_round())
            self._plan_round(rng)

    def _close_round(self) -> Flags:
        """Keep its probes, and go back where the centre proved worse. Returns where it did."""
        region, incumbent = self.region, self.incumbent
        means = self.means.reshape(self.points.shape[:3])
        self.probes = self.probes.extended(self.points, means, self.sweeps, MOST_PROBES)
        # The noise that a shared seed leaves grows with the distance between the points.
        distance = length(times(region.to_radii, region.centre - incumbent.point))
        paired_noise = self.paired_noise * np.maximum(distance, 1) ** 2
        trial = self.means[:, 2:4], self.scatters[:, 2:4]
        worse = incumbent.challenge(region.centre, *trial, self.sweeps, paired_noise)
        if worse.any():
            axes = region.axes * np.where(worse, region.shrinking, 1)[..., None]
            centre = np.where(worse, incumbent.point, region.centre)
            self.region = replace(region, centre=centre, axes=axes)
        return worse

    def _move(self, retreated: Flags) -> None:
        model, incumbent = self.model(self.region, WINDOW), self.incumbent
        differences = model.noise[:, :BEND].max(axis=1, keepdims=True)
        self.paired_noise = 4 * differences * model.regression.unit**2
        noise = incumbent.noise * (1 + 4 / incumbent.degrees)  # what few values may hide
        blind_growth = np.clip(self.evaluations / self.patience, 1, 100) ** 4
        self.region = next_region(self.region, model, noise, retreated, blind_growth)

    def model(self, region: Region, window: float) -> LocalModel:
        regression = Regression(
            self.probes, region.centre, region.to_radii, region.long_axis, window
        )
        return local_model.fit(regression, self.incumbent.noise, self.paired_noise)

    def so_far(self) -> "TrustRegion":
        """A copy whose round ends with its last whole sweep."""
        ended = copy.copy(self)
        if self.sweeps:
            ended.incumbent = copy.copy(self.incumbent)
            ended._close_round()
        return ended


class TrustRegionState(ValuesState):
    """The search as the loop sees it. A step evaluates one pair, and its value is zero."""

    def __init__(
        self, objective: Objective, x0: Array, bounds: tuple[Array, Array], common_numbers: bool
    ) -> None:
        super().__init__(objective, bounds, common_numbers)
        self.x0 = x0
        self.free = self.lower < self.upper
        self.search: TrustRegion | None = None
        self.values = np.full((len(x0), 2), np.nan)  # the latest pair that succeeded
        self.repeating = False  # whether this step has failed before, which its seed would repeat

    def whole(self, free_part: Array, fixed: float | None = None) -> Array:
        """With the fixed coordinates put back: their own values, unless one is given."""
        points = self.x0.copy() if fixed is None else np.full_like(self.x0, fixed)
        points[:, self.free] = free_part
        return points

    def draw(self, x: Array, rng: Generator) -> Array:
        if self.search is None:
            free = self.free
            self.search = TrustRegion(x[:, free], self.lower[free], self.upper[free], rng)
        if self.search.position % 4 == 0 or self.repeating:
            self.new_seed(rng)
        self.repeating = True
        pair = self.search.next_pair
        values = [self.evaluate(self.whole(pair[:, side]), rng) for side in (0, 1)]
        undefined = 0 * (values[0] + values[1])
        np.copyto(self.values, np.hstack(values), where=undefined == 0)
        return undefined + np.zeros_like(x)

    def adjust(self, x: Array, proposed: Array, rng: Generator) -> Array:
        assert self.search is not None
        self.repeating = False
        self.search.add(self.values, rng)
        return proposed if self.search.position else self.whole(self.search.region.centre)
