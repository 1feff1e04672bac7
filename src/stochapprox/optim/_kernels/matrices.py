"""What the matrix rules ask of a back end: passes over matrices of any shapes at once.

The formulas, and the reason for δ, are with the rules.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.spec import Coefficients

INPUT_DAMPING = 0.01  # δ
SURGE = 64.0  # times the usual mean of G², beyond which a whole gradient is clipped


class Matrix(NamedTuple):
    """One matrix within a parameter. Under sharding this process has some of its rows, or none.

    Rows and columns are as they lie in memory: either can be the outputs.
    """

    tensor: int  # in the batch
    start: int  # of the first row that is here, in that tensor
    position: int  # of the same element in the whole parameter, for the rounding noise
    rows: int  # that are here
    all_rows: int
    columns: int
    row_stride: int
    outputs: int
    inputs: int
    # Where its entries begin in the parameter's r and c,
    r_at: int
    c_at: int
    # in `Workspace.squares` and `Workspace.scales`,
    outputs_at: int
    inputs_at: int
    rows_at: int
    columns_at: int
    # and in `Workspace.directions`.
    direction_at: int = 0


@dataclass(frozen=True)
class Workspace:
    """The matrices of a batch, and the vectors that their passes read and write."""

    matrices: list[Matrix]
    moment_names: tuple[str, ...]  # of r, c and any v in the batch's state
    corrects_bias: (
        bool  # whether r and c start at zero. If not, a first gradient seeds every average
    )
    # These two have an entry for each output of each matrix, and then for each input.
    squares: Tensor
    scales: Tensor  # a and b
    bounds: Tensor  # for each matrix: the largest size of an entry of g, which is 0 if all are 0
    directions: Tensor  # D, in row-major matrices


class MatrixPasses(ABC):
    """g is the gradient after the ceiling, `maximize` and coupled decay.

    A step calls `begin`, then any of the passes, and then `end`. Results never depend on the number
    of threads, or on the order in which tiles run.
    """

    @abstractmethod
    def begin(self, batch: Batch, k: Coefficients) -> None: ...

    @abstractmethod
    def end(self) -> None:
        """Let go of the batch. A back end that keeps step counts advances them."""

    @abstractmethod
    def measure(self) -> None:
        """`squares` ← this process's share of the mean of g² over each row and each column."""

    @abstractmethod
    def advance(self, takes_roots: bool = False) -> None:
        """Limit any spike or surge in `squares`, average them into r and c, and set `bounds`.

        `scales` ← a and b, or their square roots. The later passes call those a and b too.
        """

    @abstractmethod
    def step_drop_in(self) -> None:
        """Move m and x by the drop-in rule, on r and c as they stand, and `measure` on the way."""

    @abstractmethod
    def step_scaled(self) -> None:
        """`scale_momentum` and `move` in one pass, which stores no D and scales it only once."""

    @abstractmethod
    def scale_momentum(self) -> None:
        """With g clipped at its bound: m ← βm + (1 − β)g, then Dᵢⱼ ← aᵢ·bⱼ·(βm + (1 − β)g)ᵢⱼ."""

    @abstractmethod
    def measure_directions(self) -> None:
        """As `measure`, of aᵢ·bⱼ·Dᵢⱼ."""

    @abstractmethod
    def advance_outputs(self) -> None:
        """Average each output's `squares` over aᵢ² into v, or seed a v of 0. aᵢ ← 1/(√vᵢ + ε)."""

    @abstractmethod
    def move(self) -> None:
        """xᵢⱼ ← (1 − αλ)·xᵢⱼ − gain·α·aᵢ·bⱼ·Dᵢⱼ, or only the decay if the matrix's bound is 0."""
