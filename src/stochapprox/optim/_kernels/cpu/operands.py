"""What every CPU kernel does with a parameter: read x, g and m, and write x and m."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch

from stochapprox._modes import MOMENTUM
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.cpu import eight_bit, ir, jobs
from stochapprox.optim._kernels.cpu.ir import INT, Value
from stochapprox.optim._kernels.cpu.rounding import STORED_AS, hashed, rounded, widened
from stochapprox.optim._kernels.portable.eight_bit import GROUP
from stochapprox.optim._kernels.portable.rounding import POSITION_STRIDE, STEP_STRIDE
from stochapprox.optim._kernels.spec import (
    MOMENTUM_SCALE,
    Coefficients,
    ceiling,
    negligible,
    working_dtype,
)

# Every kernel's `Inputs` begin with these columns. Its own follow.
STATE_NAMES = (MOMENTUM, MOMENTUM_SCALE)
_PARAM, _GRAD, _MOMENTUM, _MOMENTUM_SCALE, OWN_COLUMNS = range(5)
LANES = 16


class Dtypes(NamedTuple):
    x: torch.dtype
    g: torch.dtype
    m: torch.dtype | None

    @staticmethod
    def of(batch: Batch) -> "Dtypes":
        return Dtypes(batch.params[0].dtype, batch.grads[0].dtype, batch.dtype_of(MOMENTUM))

    @property
    def number(self) -> Any:
        """The type of the arithmetic."""
        return STORED_AS[working_dtype(self.x)]

    @property
    def floor(self) -> float:
        return negligible(self.x)


def coefficients(task: jobs.Task, steps: Value, seeds: bool) -> Any:
    """In float64, for a parameter that has taken so many steps."""
    k = task.coefficients()
    if not seeds:
        return k
    pairs = zip(k.seeding(), k, strict=True)
    chosen: list[Any] = [
        now if first is now else ir.where(steps.equals(0), first, now) for first, now in pairs
    ]
    return Coefficients(*chosen)


def bias_corrections(k: Any, terms_in_d: Value, terms_in_v: Value) -> tuple[Value, Value]:
    """Adam's corrections of d and v, which are averages of so many terms, as factors of α and ε."""
    first = 1 - ir.power(k.beta, terms_in_d.to(ir.DOUBLE))
    root_of_second = ir.sqrt(1 - ir.power(k.beta2, terms_in_v.to(ir.DOUBLE)))
    return root_of_second / first, root_of_second


def narrowed(k: Any, number: Any) -> Any:
    return k._make(each.to(number) if isinstance(each, Value) else each for each in k)


class Operands:
    """One parameter's x, g and m. `offset` is where its first element lies in the whole."""

    def __init__(
        self, task: jobs.Task, tensor: Value, offset: Value, dtypes: Dtypes, adjusts: bool
    ) -> None:
        self.dtypes = dtypes
        self.adjusts = adjusts  # whether there is `maximize` or coupled decay
        self.x = ir.Array(task.address(_PARAM, tensor), STORED_AS[dtypes.x])
        self.g = ir.Array(task.address(_GRAD, tensor), STORED_AS[dtypes.g])
        self.m = ir.Array(task.address(_MOMENTUM, tensor), STORED_AS[dtypes.m or dtypes.x])
        self.scales = ir.Array(task.address(_MOMENTUM_SCALE, tensor), ir.SHORT)
        self.counter = (offset * POSITION_STRIDE + task.steps(tensor) * STEP_STRIDE).to(INT)
        k = task.coefficients()
        self.shrink = (1 - k.lr * k.decoupled_decay).to(dtypes.number)
        self.sign, self.coupled_decay = k.sign.to(dtypes.number), k.coupled_decay.to(dtypes.number)
        self.coded = dtypes.m == torch.int8  # then every span is a whole group
        self.lanes = GROUP if self.coded else max(ir.CACHE_LINE // dtypes.x.itemsize, LANES)

    def each(self, start: Value, length: Value) -> Iterator["Elements"]:
        """A loop over that stretch."""
        for span in ir.spans(start, length, self.lanes, ragged=not self.coded):
            yield Elements(self, span, start)

    def in_two_stages(
        self, start: Value, length: Value, first: Callable[..., Any], second: Callable[..., None]
    ) -> None:
        """The same as `ir.in_two_stages`, for functions of `Elements`."""
        ir.in_two_stages(
            ir.Span(start, self.lanes),
            length,
            lambda span: first(Elements(self, span, start)),
            lambda span, *found: second(Elements(self, span, start), *found),
            ragged=not self.coded,
        )

    def zeros(self) -> Value:
        return ir.constant(0, self.dtypes.number, self.lanes)


class Elements:
    """A span of them. LLVM drops whatever a kernel does not use.

    All are read before any is written. Large tensors start at the same offset in a page, and a
    processor stalls on a read whose low address bits match a write just before it.
    """

    def __init__(self, operands: Operands, span: ir.Span, stretch_start: Value) -> None:
        self._of, self.span = operands, span
        self.columns = span._replace(start=span.start - stretch_start)  # if the stretch is a row
        dtypes = operands.dtypes
        stored_x = operands.x[span]
        self.weight = widened(stored_x, dtypes.x)
        self.grad = self._gradient()
        if operands.coded:
            self.previous = eight_bit.decoded(
                operands.m[span], operands.scales[span.start // GROUP]
            )
        else:
            self.previous = widened(operands.m[span], dtypes.m) if dtypes.m else operands.zeros()
        self._counter = operands.counter + span.start.to(INT) * POSITION_STRIDE
        bits = self._counter + ir.lane_numbers(span.lanes, POSITION_STRIDE)
        self.noise = hashed(
            bits ^ stored_x.to(INT, signed=False) if dtypes.x.itemsize == 2 else bits
        )

    def prefetch(self) -> None:
        """Arithmetic delays a loop's reads, so the processor's own prefetcher falls behind."""
        for array in (self._of.x, self._of.g, self._of.m)[: 3 if self._of.dtypes.m else 2]:
            array.prefetch(self.span)

    def _gradient(self) -> Value:
        """After the ceiling, `maximize` and coupled decay."""
        operands, dtypes = self._of, self._of.dtypes
        grad = widened(operands.g[self.span], dtypes.g)
        if dtypes.g != torch.float16:  # whose range ends at the ceiling
            grad = ir.saturated(grad, ceiling(dtypes.x))
        if (dtypes.x, dtypes.g) == (torch.bfloat16, torch.float32):
            # Noise would carry out of a NaN whose low bits are set.
            grad = ir.where(grad.equals(grad), grad, float("nan"))
        if operands.adjusts:  # 0 × an infinite parameter, such as a mask, would be NaN
            decay = operands.coupled_decay
            grad = grad * operands.sign + ir.where(decay.equals(0), 0, decay * self.weight)
        return grad

    def store_momentum(self, momentum: Value) -> None:
        operands, span = self._of, self.span
        if operands.coded:
            operands.scales[span.start // GROUP], factor = eight_bit.scaling(momentum)
            operands.m[span] = eight_bit.encoded(momentum, factor, self._counter)
        elif operands.dtypes.m:
            operands.m[span] = rounded(momentum, operands.dtypes.m, self.noise)

    def move(self, step: Value) -> None:
        """x ← (1 − αλ)·x − step."""
        moved = ir.multiply_add(self._of.shrink, self.weight, -step)
        self._of.x[self.span] = rounded(moved, self._of.dtypes.x, self.noise)
