"""What a fit asks of a model, and how a plain function answers. The models of `pk` do so too."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
import pandas as pd

from stochapprox._arguments import Array, function
from stochapprox._tables import cells, roles
from stochapprox._tables.labels import Label, label, positions
from stochapprox._tables.table import Table, rows_of

Values = Mapping[str, Array]  # of parameters, on their natural scale
Function = Callable[[Values, Mapping[str, Array]], Any]
_PROBE_ROWS = 48


class Design(Protocol):
    """A model, bound to a table."""

    def predictor(
        self, subjects: Array, outputs: Array, names: Sequence[Label] = ()
    ) -> Callable[[Values, Values], Array]:
        """A function of those subjects' parameters, of shapes (draws, subjects) and (draws, rows).

        `outputs` gives each of their rows a position among the `names`, or −1 if it is not
        predicted. The result has shape (draws, predicted rows).
        """

    def notes(self) -> list[str]:
        """On rows that may be meant otherwise than they are read."""

    def on_grid(self, x: str, grid: Array) -> tuple[pd.DataFrame, Array]:
        """One subject's table with these values of x as well, and which rows form the curve."""

    def probe(self) -> tuple[dict[str, Any], Array]:
        """The columns of an invented table like this one, and the subject of each of its rows."""


@runtime_checkable
class Model(Protocol):
    _reads_history: bool  # whether a prediction depends on the subject's other rows
    _cost: int  # of a prediction, beside a closed form's
    _outputs: tuple[Label, ...]  # the names that it gives them

    @property
    def _description(self) -> str | None: ...

    def _check_parameters(self, names: Sequence[str], allow_others: bool = False) -> list[str]:
        """Returns those that it is known not to take."""

    def _observation_records(self, frame: pd.DataFrame) -> Array:
        """For each row, whether it is one, and not a dose, a reset or a row that is marked MDV."""

    def _design(self, table: Table, occasions: Sequence[str] = ()) -> Design: ...

    def _mirror_image(self, values: Mapping[str, float]) -> dict[str, float]:
        """The changes, if any are known, that give the same typical curve."""

    def _side(self, values: Mapping[str, float]) -> bool:
        """Which of two mirror images this is."""


def as_model(model: Model | Function) -> Model:
    if isinstance(model, Model):
        return model
    function("model", model, "(parameters, columns)")
    return _RowFunction(model)


class _RowFunction:
    _reads_history = False
    _cost = 1
    _outputs: tuple[Label, ...] = ()
    _description = None

    def __init__(self, predict: Function) -> None:
        self._predict = predict

    def _check_parameters(self, names: Sequence[str], allow_others: bool = False) -> list[str]:
        return []

    def _observation_records(self, frame: pd.DataFrame) -> Array:
        events, missing = (cells.optional_numbers(frame, name) for name in ("EVID", "MDV"))
        return (events == roles.OBSERVATION) & (missing == 0)

    def _design(self, table: Table, occasions: Sequence[str] = ()) -> Design:
        return _RowDesign(self._predict, table)

    def _mirror_image(self, values: Mapping[str, float]) -> dict[str, float]:
        return {}

    def _side(self, values: Mapping[str, float]) -> bool:
        return True


class RowParameters(Mapping[str, Array]):
    """The `p` of a user's function: each parameter at the given rows, once it is asked for."""

    def __init__(self, by_subject: Values, by_row: Values, subjects: Array, rows: Any) -> None:
        self._by_subject, self._by_row = by_subject, by_row
        self._subjects, self._rows = subjects, rows
        self.asked: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self.asked:
            if name in self._by_subject:
                self.asked[name] = self._by_subject[name].take(self._subjects, axis=1)
            elif name in self._by_row:
                self.asked[name] = self._by_row[name][:, self._rows]
            else:
                raise KeyError(
                    f"the model uses the parameter {name!r}, but start has only {[*self]}"
                )
        return self.asked[name]

    def __iter__(self) -> Iterator[str]:
        return iter([*self._by_subject, *self._by_row])

    def __len__(self) -> int:
        return len(self._by_subject) + len(self._by_row)


class _RowDesign:
    def __init__(self, predict: Function, table: Table) -> None:
        self.predict, self.table = predict, table
        self.columns: dict[str, Array] = {}  # those that the function has read

    def column(self, name: str) -> Array:
        if name not in self.columns:
            if name not in self.table.frame.columns:  # t must not find T
                raise cells.missing_column(self.table.frame, name)
            self.columns[name] = self.table.numbers_or_text(name)
        return self.columns[name]

    def predictor(
        self, subjects: Array, outputs: Array, names: Sequence[Label] = ()
    ) -> Callable[[Values, Values], Array]:
        table, rows = self.table, np.flatnonzero(outputs >= 0)
        columns = _RowColumns(self, rows_of(subjects, table.firsts, table.counts)[rows])
        owners = np.arange(len(subjects)).repeat(table.counts[subjects])[rows]
        chosen = slice(None) if len(rows) == len(outputs) else rows

        def predict(by_subject: Values, by_row: Values) -> Array:
            draws = max(len(each) for each in (*by_subject.values(), *by_row.values()))
            result = self._call(RowParameters(by_subject, by_row, owners, chosen), columns)
            if not isinstance(result, Mapping):
                return _checked(result, (draws, len(rows)))
            returned = list(result.values())
            places = positions(names, list(map(label, result)))
            if not names or None in places:
                raise ValueError(
                    f"the model returns the outputs {list(result)}, but the fit has {list(names)}. "
                    "Name the column of outputs by output=, and each one's outcome in a mapping"
                )
            choices = [_checked(returned[place or 0], (draws, len(rows))) for place in places]
            return np.select([outputs[rows] == code for code in range(len(names))], choices)

        return predict

    def _call(self, parameters: Values, columns: Mapping[str, Array]) -> Any:
        try:
            return self.predict(parameters, columns)
        except TypeError as error:
            if text := [name for name, values in self.columns.items() if values.dtype == object]:
                message = f"the model failed on the text in the columns {text}: {error}"
                raise ValueError(message) from error
            raise

    def notes(self) -> list[str]:
        return []

    def on_grid(self, x: str, grid: Array) -> tuple[pd.DataFrame, Array]:
        """Between rows, the other columns keep the values of the row before."""
        observed = self.table.numbers(x)
        order = observed.argsort()
        before = order[np.searchsorted(observed[order], grid, side="right") - 1]
        frame = self.table.frame.iloc[before].copy()
        frame[x] = grid
        return frame, np.ones(len(grid), bool)

    def probe(self) -> tuple[dict[str, Any], Array]:
        """Each column's values are shuffled on their own, so that no row is a real one."""
        rng = np.random.default_rng(0)
        columns = {
            name: spread_of(values, _PROBE_ROWS, rng)
            for name, values in sorted(self.columns.items(), key=lambda pair: str(pair[0]))
        }
        return columns, np.arange(_PROBE_ROWS)


def spread_of(values: Array, count: int, rng: np.random.Generator) -> list[Label]:
    """So many of the distinct values, evenly by rank, in a random order."""
    distinct = np.unique(values.astype(str) if values.dtype == object else values)
    chosen: list[Label] = distinct[rng.permutation(count) * len(distinct) // count].tolist()
    return chosen


class _RowColumns(Mapping[str, Array]):
    """The `d` of a user's function."""

    def __init__(self, design: _RowDesign, rows: Array) -> None:
        self._design, self._rows = design, rows
        self._read: dict[str, Array] = {}

    def __getitem__(self, name: str) -> Array:
        if name not in self._read:
            self._read[name] = self._design.column(name)[self._rows]
            self._read[name].flags.writeable = False
        return self._read[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._design.table.frame.columns)

    def __len__(self) -> int:
        return len(self._design.table.frame.columns)


def _checked(result: Any, shape: tuple[int, int]) -> Array:
    prediction = np.asarray(result)
    allowed = (shape, (1, shape[1]), shape[1:])
    if prediction.dtype.kind not in "biuf" or prediction.shape not in allowed:
        raise ValueError(
            f"the model must return a real prediction for each draw and row, shape {shape}, "
            f"but returned {prediction.dtype} of shape {prediction.shape}"
        )
    return prediction if prediction.shape == shape else np.broadcast_to(prediction, shape)
