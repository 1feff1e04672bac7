"""What every rule says of itself. The planner, the checks and the checkpoints read nothing else."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Self

from torch import Tensor

from stochapprox._modes import Mode, MomentWeights
from stochapprox.optim._formats.codes import Codes
from stochapprox.optim._formats.floats import StateForm, StateFormat
from stochapprox.optim._kernels.backends import Backend
from stochapprox.optim._kernels.batch import Batch, Step
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Coefficients


class Numbers(NamedTuple):
    """The settings of a group that may change at any step, and leave its plan as it is."""

    lr: float | Tensor  # a tensor only on an accelerator, where reading it would synchronise
    beta: float
    beta2: float | None  # if not the rule's default
    eps: float
    decoupled_decay: float | Tensor  # likewise
    coupled_decay: float
    maximize: bool


class Context(NamedTuple):
    """What a rule is planned with."""

    backend: Backend
    scratch: Scratch
    replicated: bool  # whether every process takes this same step on these plain tensors


@dataclass(frozen=True, kw_only=True)
class UpdateRule(ABC):
    """Its fields are all the settings that shape a step. Parameters with equal rules step together.

    Its `plan` sees only real and dense tensors of this process, and a momentum that the kernel can
    read. `_plan/adapters.py` makes them so, by what the other methods answer.
    """

    storage: StateFormat

    # By its name in a checkpoint, the form of each state tensor but the momentum, given the rule
    # and the parameter. A form of None means that these settings do not keep it.
    STATE: ClassVar[Mapping[str, Callable[[Any, Tensor], StateForm | None]]] = {}
    # Whether it needs working memory of its parameters' size, and so takes a few at a time.
    HAS_TEMPORARIES: ClassVar[bool] = False

    @abstractmethod
    def plan(self, batch: Batch, context: Context) -> Step:
        """Work out all that depends on shapes and dtypes alone, and return the rest."""

    @abstractmethod
    def plan_accumulation(self, batch: Batch, context: Context) -> Step:
        """A step at α = 0, which only adds g to m, and g² to any second moment of g."""

    @abstractmethod
    def coefficients(self, numbers: Numbers) -> Coefficients: ...

    @abstractmethod
    def describe(self) -> tuple[str, str]:
        """For the summary: its name, and any detail."""

    @abstractmethod
    def takes_shards(self, param: Tensor) -> bool:
        """Whether each process can step its own shard of this DTensor. All must answer alike."""

    def __str__(self) -> str:
        return f"the {self.describe()[0]} rule"

    @property
    def keeps_momentum(self) -> bool:
        return True

    @property
    def takes_sparse_gradients(self) -> bool:
        return False

    @property
    def densifies_gradients(self) -> bool:
        """Whether it takes a sparse gradient as the dense one, and so steps every row."""
        return False

    @property
    def skips_overflows(self) -> bool:
        """Whether its Triton programs alone make up the step, and so can do GradScaler's work."""
        return False

    def problem(self, param: Tensor) -> str | None:
        """Why it cannot step this parameter, as the rest of a sentence that names it."""
        return None

    def accumulation_problem(self) -> str | None:
        """The setting that needs the whole batch's gradient."""
        return None

    def triton_obstacle(self) -> str | None:
        return None

    def takes_memory_order(self, param: Tensor) -> bool:
        """Whether kernels can take its elements as they lie, if that is not row-major."""
        return False

    def stretches(self, param: Tensor) -> list[int]:
        """The lengths into which the kernels cut its elements."""
        return [1]

    def batch_key(self, param: Tensor) -> Hashable:
        """What else the parameters of one batch must share."""
        return None

    def simplest(self) -> Self:
        """The same kernels, with settings that suit any matrix."""
        return self

    @property
    def codes(self) -> Codes | None:
        """The momentum's format, unless that is floats."""
        return self.storage if self.keeps_momentum and isinstance(self.storage, Codes) else None

    def state_forms(self, param: Tensor) -> dict[str, StateForm]:
        forms = self.storage.momentum_forms(param) if self.keeps_momentum else {}
        others = {name: form_of(self, param) for name, form_of in self.STATE.items()}
        return forms | {name: form for name, form in others.items() if form is not None}


def coefficients(
    numbers: Numbers, beta2: float, weights: MomentWeights, gain: float = 1.0
) -> Coefficients:
    lr, beta, _, eps, decoupled, coupled, maximize = numbers
    sign = -1.0 if maximize else 1.0
    return Coefficients(
        lr, gain, decoupled, coupled, sign, beta, 1 - beta, beta2, weights.old, weights.new, eps
    )


def coefficients_in(mode: Mode, numbers: Numbers) -> Coefficients:
    beta2 = mode.default_beta2(numbers.beta) if numbers.beta2 is None else numbers.beta2
    return coefficients(numbers, beta2, mode.moment_weights(numbers.beta, beta2))
