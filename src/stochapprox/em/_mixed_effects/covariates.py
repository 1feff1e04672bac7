"""Covariates, and the standardised terms by which they act on a parameter."""

from dataclasses import KW_ONLY, dataclass, replace
from typing import Literal

import numpy as np
import pandas as pd

from stochapprox._arguments import POSITIVE, Array, number, one_of
from stochapprox._tables.labels import Label, label, positions
from stochapprox._tables.table import Table

_MAX_LEVELS = 50  # each is an effect to fit, and a Hessian costs the square of their number


@dataclass(frozen=True)
class Covariate:
    """How a column x acts on a parameter, for the `covariates` of `MixedEffects`.

    The "linear" form adds c·(x − reference) on the parameter's link scale. The "power" form
    multiplies a positive parameter by (x / reference)ᶜ.

    Parameters
    ----------
    column : str
    reference : float, or a factor's level, optional
        Where the parameter has its typical value. By default 0, or the first level.
    form : {"linear", "power"}
    coefficient : float, optional
        Holds c at this value. By default it is fitted.

    Examples
    --------
    >>> allometry = {"CL": Covariate("WT", 70, form="power", coefficient=0.75)}
    """

    column: str
    reference: float | str | None = None
    _: KW_ONLY
    form: Literal["linear", "power"] = "linear"
    coefficient: float | None = None

    def __post_init__(self) -> None:
        one_of("form", self.form, ("linear", "power"))
        if self.form == "power":
            number(f"the reference of {self.column!r}, for a power,", self.reference, POSITIVE)
        if self.coefficient is not None:
            number("coefficient", self.coefficient)


@dataclass(frozen=True)
class Term:
    """A covariate's effect on a parameter. A factor has one for each level but the first."""

    parameter: str
    column: str
    levels: list[Label] | None
    level: Label | None
    centre: float = 0.0
    scale: float = 1.0
    reference: float = 0.0
    power: bool = False

    @property
    def name(self) -> str:
        return f"{self.parameter}:{self.column}" + (f"[{self.level}]" if self.levels else "")

    def values(self, table: Table) -> Array:
        return (self._unscaled(table) - self.centre) / self.scale

    def _unscaled(self, table: Table) -> Array:
        if self.levels is not None:
            codes, found = _factor(table, self.column)
            places = positions(found, self.levels)
            if None in places:
                unknown = found[places.index(None)]
                raise ValueError(
                    f"column {self.column!r} has a level that was not fitted: {unknown!r}"
                )
            return np.equal(places, self.levels.index(self.level))[codes].astype(float)  # type: ignore[arg-type]
        values = table.numbers(self.column)
        if not self.power:
            return values - self.reference
        if values.min() <= 0:
            raise ValueError(
                f"a power of {self.column!r} needs positive values, but it is {values.min():g} "
                f"for {table.where(values.argmin())}"
            )
        return np.log(values / self.reference)

    def follows(self, covariate: Covariate) -> bool:
        """Whether it could have come from that declaration."""
        if (self.column, self.power) != (covariate.column, covariate.form == "power"):
            return False
        if self.levels is None:
            return self.reference == (covariate.reference or 0)
        given = covariate.reference
        return given is None or positions([label(given)], self.levels) == [0]


def terms_for(
    parameter: str, covariate: Covariate, table: Table, observed: Array, centred: bool
) -> list[Term]:
    """They are not `centred` for a parameter that is held, since it is held at the reference."""
    column = covariate.column
    if covariate.form == "power" or not _is_factor(table, column):
        reference = number(f"the reference of {column!r}", covariate.reference or 0)
        terms = [
            Term(parameter, column, None, None, 0.0, 1.0, reference, covariate.form == "power")
        ]
    else:
        levels = _levels(covariate, table)
        contrasts = levels[1:] or levels  # a single level is then refused as constant
        terms = [Term(parameter, column, levels, level) for level in contrasts]
    if covariate.coefficient is None:
        return [_standardised(term, table, observed, centred) for term in terms]
    if len(terms) > 1:
        raise ValueError(f"factor {column!r} has several coefficients, so one cannot be given")
    return terms


def _is_factor(table: Table, name: str) -> bool:
    """Codes such as "01" are. Text is not where it has decimals, or "." for a missing number."""
    column = table.column(name)
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    values = column.dropna().unique()
    if all(isinstance(each, str) and each.isdecimal() for each in values):
        return not table.had_blanks(name)
    return bool(table.numbers_or_text(name).dtype == object)


def _levels(covariate: Covariate, table: Table) -> list[Label]:
    """With the reference first."""
    column = covariate.column
    _, levels = _factor(table, column)
    if len(levels) > _MAX_LEVELS:
        raise ValueError(
            f"covariate {column!r} has {len(levels)} levels: {_MAX_LEVELS} at most. A text column "
            "is a factor, so convert it if it holds numbers"
        )
    if covariate.reference is not None:
        (place,) = positions([label(covariate.reference)], levels)
        if place is None:
            raise ValueError(f"{column!r} has the levels {levels}, not {covariate.reference!r}")
        levels.insert(0, levels.pop(place))
    return levels


def _factor(table: Table, name: str) -> tuple[Array, list[Label]]:
    """Its levels are in the order of its categories, or else sorted as pandas sorts them."""
    codes, found = table.codes(name, "where a level is needed")
    _, in_order = pd.factorize(table.column(name), sort=True)
    levels = [
        found[place or 0] for place in dict.fromkeys(positions([*map(label, in_order)], found))
    ]
    return np.array(positions(found, levels))[codes], levels


def _standardised(term: Term, table: Table, observed: Array, centred: bool) -> Term:
    """Over the `observed` rows if it varies there, so that an ignored row changes no digit."""
    values = term.values(table)
    if np.ptp(values) == 0:
        raise ValueError(f"covariate {term.column!r} is constant, so its effect cannot be fitted")
    if np.ptp(values[observed]) > 0:
        values = values[observed]
    return replace(term, centre=values.mean() if centred else 0.0, scale=values.std())
