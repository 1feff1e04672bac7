"""`GaussianMixture`: scikit-learn's interface to the fit."""

import math
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike
from sklearn import exceptions
from sklearn.base import BaseEstimator, DensityMixin
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data
from tqdm import tqdm

from stochapprox._arguments import Array, whole_number
from stochapprox._limits import MAX_NUMBERS, check_limit
from stochapprox._progress import progress_bar
from stochapprox._solver import run
from stochapprox.em._gaussian_mixture import (
    attributes,
    fitting,
    predictions,
    settings,
    stored,
    stream,
    tables,
)
from stochapprox.em._gaussian_mixture.collapse import charged_parameters, collapsed
from stochapprox.em._gaussian_mixture.columns import ColumnRanges
from stochapprox.em._gaussian_mixture.e_step import Gaussians
from stochapprox.em._gaussian_mixture.field import MixtureField
from stochapprox.em._gaussian_mixture.fitter import Fitter
from stochapprox.em._gaussian_mixture.fitting import MixtureRun
from stochapprox.em._gaussian_mixture.m_step import factorise
from stochapprox.em._gaussian_mixture.objective import MixtureObjective, bic
from stochapprox.em._gaussian_mixture.parameters import Components
from stochapprox.em._gaussian_mixture.sources import DaskSource, LocalSource, Source, is_dask

_SEED_LIMIT = 2**31  # scikit-learn's seeds must fit in a C int


class MixtureConvergenceWarning(run.ConvergenceWarning, exceptions.ConvergenceWarning):  # type: ignore[misc]
    """Filters for either library's warning catch it."""


class GaussianMixture(DensityMixin, BaseEstimator):  # type: ignore[misc]
    """A Gaussian mixture with the interface of `sklearn.mixture.GaussianMixture`.

    The density is Σₖ πₖ N(x; μₖ, Σₖ). EM maximises the likelihood of the values as they were
    rounded, with a weak conjugate prior on the covariances. For the responsibilities rᵢₖ ::

        E-step    rᵢₖ ∝ πₖ N(xᵢ; μₖ, Σₖ) exp(−½ tr Σₖ⁻¹R)
        M-step    πₖ ∝ nₖ = Σᵢ rᵢₖ        Σₖ = (nₖ (Sₖ + R) + νΨ) / (nₖ + ν)

    μₖ and Sₖ are the rows' mean and covariance, weighted by rᵢₖ. R is diagonal, with δ² / 12 for a
    column that was recorded in steps of δ. The prior is ν = 0.005 rows with a covariance Ψ that is
    no wider than the data's.

    EM finds only a local maximum, so its start is the best of a search on a sample of the rows,
    which splits and merges components. On large data the first E-steps read batches, as in
    `MiniBatchEM` and `SpiderEM`.

    X may hold NaN for values missing at random, and may be memory-mapped or a Dask array. With
    full or tied covariances, components × features² may be at most 200,000,000.

    Parameters
    ----------
    n_components : int, "auto", or a range or list of int
        With several sizes, the one with the lowest BIC is chosen. "auto" is 1 to 20.
    covariance_type, max_iter, n_init, init_params
    weights_init, means_init, precisions_init, random_state, warm_start, verbose, verbose_interval
        As in scikit-learn. An iteration is a pass over the data, or a round of batches. Each
        of the `n_init` starts is a search. A start that is given, even in part, replaces it.
    tol : float or "auto"
        The fit has converged when an exact EM iteration changes the objective per row by less.
        "auto" is 0.001, and goes on further where iterations are cheap.
    reg_covar : float or "auto"
        "auto" is R, and the objective above. A number is added to every variance instead, with no
        prior and no term in the E-step, which is scikit-learn's EM.
    method : {"auto", "exact", "minibatch", "spider"}
        "auto" is "exact" for small data and "minibatch" for large. Each ends with exact iterations.
    batch_size : int, optional
        The rows in the first batches.

    Attributes
    ----------
    weights_, means_, covariances_, precisions_, precisions_cholesky_
    converged_, n_iter_, lower_bound_, lower_bounds_, n_features_in_, feature_names_in_
        As in scikit-learn. The bounds are the objective per row, estimated for a round of batches.
        Attributes that are set by hand count, and an error says if they contradict each other.
    n_components_ : int
    scores_ : pandas.DataFrame
        Only if there were several sizes. For each, its `bic`, total `log_likelihood` and number of
        `parameters`, whether EM was run until it `converged`, and whether a component `collapsed`.
    collapsed_ : ndarray of bool, shape (n_components,)
        Whether each component shrank onto outliers or tied values. `fit` then warns.
    passes_ : list of float
        How many times the data had been read at each entry of `lower_bounds_`.
    method_ : str
    reg_covar_ : ndarray, shape (n_features,)
    n_samples_seen_ : float
        The total weight of the rows.

    References
    ----------
    Dempster, Laird and Rubin (1977). Maximum likelihood from incomplete data via the EM algorithm.
    Journal of the Royal Statistical Society, Series B 39.

    Fraley and Raftery (2007). Bayesian regularization for normal mixture estimation and model-based
    clustering. Journal of Classification 24. The prior.

    Ghahramani and Jordan (1994). Supervised learning from incomplete data via an EM approach.
    Advances in Neural Information Processing Systems 6. The E-step with missing values.

    Ueda, Nakano, Ghahramani and Hinton (2000). SMEM algorithm for mixture models. Neural
    Computation 12. Splits and merges.

    Examples
    --------
    >>> X = [[0.0, 1], [0.2, 1.2], [0.1, np.nan], [9, 5], [9.2, 5.4], [9.1, 5.2]]
    >>> mixture = GaussianMixture(2, covariance_type="diag", random_state=0).fit(X)
    >>> mixture.impute([[0.1, np.nan]]).round(2)
    array([[0.1, 1.1]])
    >>> X = np.random.default_rng(0).normal(size=(300, 2)) + np.repeat([[0], [6], [12]], 100, 0)
    >>> GaussianMixture("auto", random_state=0).fit(X).n_components_
    3
    """

    lower_bound_: float
    method_: str
    reg_covar_: Array

    def __init__(
        self,
        n_components: int | str | Sequence[int] = 1,
        *,
        covariance_type: str = "full",
        tol: float | str = "auto",
        reg_covar: float | str = "auto",
        max_iter: int = 100,
        n_init: int = 1,
        init_params: str = "kmeans",
        weights_init: ArrayLike | None = None,
        means_init: ArrayLike | None = None,
        precisions_init: ArrayLike | None = None,
        random_state: int | np.random.RandomState | None = None,
        warm_start: bool = False,
        verbose: int = 0,
        verbose_interval: int = 10,
        method: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.covariance_type = covariance_type
        self.tol = tol
        self.reg_covar = reg_covar
        self.max_iter = max_iter
        self.n_init = n_init
        self.init_params = init_params
        self.weights_init = weights_init
        self.means_init = means_init
        self.precisions_init = precisions_init
        self.random_state = random_state
        self.warm_start = warm_start
        self.verbose = verbose
        self.verbose_interval = verbose_interval
        self.method = method
        self.batch_size = batch_size

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return stored.saved(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(stored.opened(state))

    def fit(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Fit to X, of shape (rows, features). A weight of 2 counts a row twice."""
        draft = object.__new__(type(self))  # so that an error leaves this estimator as it was
        draft.__dict__.update(self.__dict__)
        cautions = draft._fit(X, sample_weight)
        self.__dict__ = draft.__dict__
        if not self.converged_ and self.max_iter:
            message = f"EM did not converge in {self.n_iter_} iterations: raise max_iter or tol"
            warnings.warn(message, MixtureConvergenceWarning, stacklevel=2)
        for message in cautions:
            warnings.warn(message, stacklevel=2)
        return self

    def _fit(self, X: Any, sample_weight: ArrayLike | None) -> list[str]:
        """Returns what the user should be told about the result."""
        settings.check(self)
        warm = self.warm_start and hasattr(self, "means_")
        source = self._source(X, sample_weight, reset=not warm)
        if warm:
            self._check_unchanged()
        sizes = [self.n_components_] if warm else settings.sizes(self.n_components, source.count)
        settings.check_shape(self.covariance_type, sizes[-1], source)
        chooses = settings.chooses_size(self.n_components) and not warm
        self.__dict__.pop("scores_", None)
        with (
            settings.naming_memory(self, sizes[-1], source),
            progress_bar("iterations") as progress,
            source.threads(),
        ):
            fitter = Fitter(self, source, self._generator(), progress)
            if warm:
                previous = self.lower_bound_ if self.method_ == "exact" else -math.inf
                components = self._components()
                objective = self._objective(components, source.observations)
                best = fitter.continued(components, objective, previous)
            elif chooses:
                best, self.scores_ = fitter.by_bic(sizes)
            else:
                best = fitter.of_size(sizes[0])
            self._store(best.components, best.field.objective)
        self._rounding = best.field.objective.rounding.copy()
        self.converged_ = best.converged
        self.n_iter_ = len(best.values)
        self.lower_bound_ = best.value
        self.lower_bounds_ = best.values
        self.passes_ = best.passes
        self.method_ = best.options.method
        self.n_samples_seen_ = source.total_weight
        self._rows_seen = source.count
        return fitter.cautions(best, chooses)

    @property
    def n_components_(self) -> int:
        return len(self.means_)

    @property
    def _fitted_form(self) -> str:
        """As fitted, whatever `set_params` did later."""
        return getattr(self, "_form", self.covariance_type)

    def _check_unchanged(self) -> None:
        fits = self.n_components_ in settings.sizes(self.n_components)
        if not fits or self.covariance_type != self._fitted_form:
            raise ValueError("n_components or covariance_type changed, so the fit cannot continue")
        if not hasattr(self, "n_samples_seen_"):
            raise ValueError(
                "a mixture whose attributes were set by hand has no fit to continue: give them as "
                "weights_init, means_init and precisions_init instead"
            )

    def _report(self, progress: Any, current: MixtureRun) -> None:
        progress.update()
        iteration = len(current.values)
        if self.verbose and iteration % self.verbose_interval == 0:
            tqdm.write(f"Iteration {iteration}: log-likelihood {current.value:.5f}")

    def partial_fit(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> Self:
        """Update the fit with one more batch of a stream, by online EM.

        The first call is a whole fit, so its batch must hold every cluster. After a later one
        `converged_` is False, since a stream has no end to converge at.
        """
        if not hasattr(self, "means_"):
            with warnings.catch_warnings(action="ignore", category=MixtureConvergenceWarning):
                return self.fit(X, sample_weight=sample_weight)
        settings.check(self)
        self._check_unchanged()
        source = self._source(X, sample_weight)
        components, seen = self._components(), self.n_samples_seen_
        observations = max(seen, self._rows_seen) + source.observations
        objective = self._objective(components, observations)
        ranges, floor = ColumnRanges.of(source), objective.floor
        read_floor = getattr(self, "_rounding", ())  # one that was set by hand stays
        is_read = objective.prior_weight and np.array_equal(read_floor, floor)
        if is_read:
            components, floor = stream.adapted(components, objective, source, ranges)
        scales = np.sqrt(components.pooled_variances())
        field = MixtureField(source, objective, components.means, scales, ranges.any_missing)
        past = field.statistics(components)  # without the floor that they had
        if is_read:
            objective = field.objective = objective._replace(floor=floor, rounding=floor)
        statistics = fitting.update_with_batch(field, past, seen, seen / self._rows_seen)
        self._store(field.m_step(statistics), objective)
        if is_read:
            self._rounding = objective.floor.copy()
        self.converged_ = False
        self.n_iter_ += 1
        self.lower_bound_ = field.value
        self.n_samples_seen_ += source.total_weight
        self._rows_seen += source.count
        return self

    def _store(self, components: Components, objective: MixtureObjective) -> None:
        form = self.covariance_type
        fitted = attributes.of(components, form)  # first, as this can fail
        self.collapsed_ = collapsed(components, objective)
        self.__dict__.update(fitted)
        self.__dict__.pop("_criterion_covariances", None)
        self._form = form
        self.reg_covar_ = objective.floor
        self._prior_scale = objective.prior_scale if objective.prior_weight else None

    def _components(self) -> Components:
        check_is_fitted(self, "means_")
        return attributes.read(vars(self), self._fitted_form)

    def _objective(self, components: Components, observations: float) -> MixtureObjective:
        """The one that was fitted, for data of that size."""
        form, features = self._fitted_form, components.means.shape[1]
        floor = attributes.variance_floor(getattr(self, "reg_covar_", 0.0), features)
        if (prior_scale := getattr(self, "_prior_scale", None)) is None:
            return MixtureObjective.plain(form, floor, components.pooled_variances())
        return MixtureObjective.rounded(form, floor, np.array(prior_scale), observations)

    def _generator(self) -> Generator:
        """As in scikit-learn, a `random_state` of None draws its seed from `np.random`."""
        seeds = check_random_state(self.random_state).randint(_SEED_LIMIT, size=4)
        return np.random.default_rng(seeds)

    def _source(self, X: Any, sample_weight: ArrayLike | None, reset: bool = False) -> Source:
        if is_dask(X):
            source = DaskSource(X, sample_weight)
            validate_data(self, source.data, reset=reset, skip_check_array=True)
            return source
        X = tables.in_universal_time(X)
        if reset:
            self._time_types = tables.time_types(X)
        elif fitted_types := getattr(self, "_time_types", None):  # older pickles have none
            X = tables.in_time_units(X, fitted_types)
        X = tables.with_nan_for_missing(X)
        rows = validate_data(self, X, reset=reset, dtype="numeric", ensure_all_finite=False)
        components = settings.sizes(self.n_components)[-1] if reset else self.n_components_
        return LocalSource(tables.times_as_numbers(rows), sample_weight, components)

    def _fitted_source(self, X: Any, sample_weight: ArrayLike | None) -> Source:
        """scikit-learn does not count the columns for attributes that were set by hand."""
        source, features = self._source(X, sample_weight), np.shape(self.means_)[1]
        if source.features != features:
            raise ValueError(f"X has {source.features} features, but means_ has {features}")
        return source

    def _each_row(self, predict: Any, X: Any) -> Any:
        gaussians = attributes.density(self._components())
        return self._fitted_source(X, None).each_row(partial(predict, gaussians))

    def predict(self, X: Any) -> Any:
        """Each row's most probable component. Like the other predictions, lazy for a Dask array."""
        return self._each_row(predictions.labels, X)

    def predict_proba(self, X: Any) -> Any:
        """Each component's probability, shape (rows, components)."""
        return self._each_row(predictions.probabilities, X)

    def score_samples(self, X: Any) -> Any:
        """The log density of each row's known values."""
        return self._each_row(predictions.log_densities, X)

    def impute(self, X: Any) -> Any:
        """X as an array, with each NaN replaced by its mean given the rest of its row."""
        return self._each_row(predictions.imputed, X)

    def fit_predict(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> Any:
        return self.fit(X, sample_weight=sample_weight).predict(X)

    def _mean_log_density(
        self, gaussians: Gaussians, X: Any, sample_weight: ArrayLike | None
    ) -> tuple[float, float]:
        """And the weight of the rows."""
        source = self._fitted_source(X, sample_weight)
        pieces = source.map(predictions.log_likelihood, None, gaussians)
        return float(sum(pieces)) / source.total_weight, source.total_weight

    def score(self, X: Any, y: object = None, sample_weight: ArrayLike | None = None) -> float:
        """The mean log-likelihood of the rows."""
        return self._mean_log_density(attributes.density(self._components()), X, sample_weight)[0]

    def _criterion_terms(self, X: Any, sample_weight: ArrayLike | None) -> tuple[float, int, float]:
        """The mean rounded log-likelihood, the number of parameters, and the weight of the rows."""
        components = stored.for_criteria(vars(self), self._components())
        objective = self._objective(components, 1)
        gaussians, _ = factorise(components, objective.without_prior(), any_missing=True)
        log_likelihood, weight = self._mean_log_density(gaussians, X, sample_weight)
        return log_likelihood, charged_parameters(components, objective, self.n_components_), weight

    def aic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """Akaike's criterion, from the same likelihood as `bic`. Lower is better."""
        log_likelihood, parameters, weight = self._criterion_terms(X, sample_weight)
        return 2 * (parameters - weight * log_likelihood)

    def bic(self, X: Any, sample_weight: ArrayLike | None = None) -> float:
        """The Bayesian information criterion. Lower is better.

        With `reg_covar="auto"` its likelihood allows for the rounding of each column, as the fit's
        does, so that a spike earns no more than the probability of its value.
        """
        return bic(*self._criterion_terms(X, sample_weight))

    def sample(self, n_samples: int = 1) -> tuple[Array, Array]:
        """Draw rows, in order of component, and return them with their components."""
        count = whole_number("n_samples", n_samples)
        components = self._components()
        numbers = count * components.means.shape[1]
        check_limit("n_samples × features", numbers, MAX_NUMBERS, "draw them in parts")
        return predictions.sample(components, count, self._generator())
