"""`MatrixPasses`, a matrix at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from stochapprox._modes import (
    MAX_FACTORED_MOMENTUM,
    MAX_FACTORED_STEP,
    MOMENTUM,
    SPIKE_ENTRIES,
    SPIKE_TOTALS,
)
from stochapprox.optim._kernels.batch import Batch
from stochapprox.optim._kernels.matrices import (
    INPUT_DAMPING,
    SURGE,
    Matrix,
    MatrixPasses,
    Workspace,
)
from stochapprox.optim._kernels.portable import rounding
from stochapprox.optim._kernels.portable.coordinates import effective_gradients, flush
from stochapprox.optim._kernels.scratch import Scratch
from stochapprox.optim._kernels.spec import Coefficients, is_rounded, negligible, working_dtype


class PortablePasses(MatrixPasses):
    def __init__(self, batch: Batch, space: Workspace, scratch: Scratch) -> None:
        self.space = space
        self.floor = negligible(working_dtype(batch.params[0].dtype))

    def begin(self, batch: Batch, k: Coefficients) -> None:
        self.batch = batch
        self.k = k

    def end(self) -> None:
        del self.batch

    def measure(self) -> None:
        for _, matrix in self._held():
            self._set_means(matrix, self._gradient(matrix).square_())

    def advance(self, takes_roots: bool = False) -> None:
        space = self.space
        for index, matrix in enumerate(space.matrices):
            k = self._coefficients(matrix)
            r, c = self._moments(matrix)
            by_output = space.squares.narrow(0, matrix.outputs_at, matrix.outputs)
            by_input = space.squares.narrow(0, matrix.inputs_at, matrix.inputs)
            limit = self._spike_limit(matrix, by_output, by_input)
            surge = limit if space.corrects_bias else self._surge_limit(c, by_output, by_input)
            space.bounds[index] = limit.minimum(surge).sqrt().where(by_input.any(), 0)
            for moment, squares, terms in ((r, by_output, len(c)), (c, by_input, len(r))):
                most = surge.minimum(limit / terms)
                moment.mul_(k.moment_old).add_(squares.minimum(most), alpha=k.moment_new)
            flush([r, c], self.floor**2)
            relative = c / c.mean().clamp_min(self.floor**2)
            space.scales.narrow(0, matrix.outputs_at, len(r)).copy_(
                1 / (r.sqrt() + k.eps).clamp_min_(self.floor)
            )
            space.scales.narrow(0, matrix.inputs_at, len(c)).copy_(
                (relative + INPUT_DAMPING) ** -0.5
            )
        if takes_roots:
            space.scales.sqrt_()

    def advance_outputs(self) -> None:
        least = self.floor**2
        for matrix in self.space.matrices:
            stored = self.batch.state[self.space.moment_names[2]][matrix.tensor]
            v = _in_memory(stored, matrix.r_at, (matrix.outputs,), (1,))
            a = self.space.scales.narrow(0, matrix.outputs_at, matrix.outputs)
            squares = self.space.squares.narrow(0, matrix.outputs_at, matrix.outputs) / a.square()
            averaged = self.k.moment_old * v + self.k.moment_new * squares
            v.copy_(averaged.where(v > least, squares).clamp_min_(least))
            a.copy_(1 / (v.sqrt() + self.k.eps))

    def step_drop_in(self) -> None:
        k = self.k
        for _, matrix in self._held():
            t = self.batch.steps[matrix.tensor] + 1
            r, c = self._moments(matrix)
            r = r.narrow(0, matrix.rows_at - matrix.outputs_at, matrix.rows)
            grad = self._gradient(matrix)
            momentum = self._new_momentum(matrix, grad)
            nesterov = momentum.lerp(grad, k.one_minus_beta)
            squares = grad.square_()
            self._set_means(matrix, squares)
            factored = r[:, None] * (c / c.mean().clamp_min(self.floor**2))
            divisor = factored.lerp_(squares, k.moment_new).div_(1 - k.beta2**t).sqrt_()
            divisor.add_(k.eps).clamp_min_(self.floor).mul_(1 - k.beta ** (t + 1))
            direction = nesterov.div_(divisor).clamp_(-MAX_FACTORED_STEP, MAX_FACTORED_STEP)
            longest = divisor.mul_(MAX_FACTORED_MOMENTUM)
            self._store(matrix, self.batch.state[MOMENTUM], momentum.clamp_(-longest, longest))
            self._move(matrix, direction)

    def step_scaled(self) -> None:
        for index, matrix in self._held():
            self._move(matrix, self._scaled(matrix, self._nesterov(index, matrix)))

    def scale_momentum(self) -> None:
        for index, matrix in self._held():
            self._direction(matrix).copy_(self._scaled(matrix, self._nesterov(index, matrix)))

    def measure_directions(self) -> None:
        for _, matrix in self._held():
            self._set_means(matrix, self._scaled(matrix, self._direction(matrix)).square_())

    def move(self) -> None:
        for index, matrix in self._held():
            direction = self._scaled(matrix, self._direction(matrix))
            self._move(matrix, direction.mul_(self.space.bounds[index] != 0))

    def _spike_limit(self, matrix: Matrix, by_output: Tensor, by_input: Tensor) -> Tensor:
        """L, or infinity if it is not exceeded by both a row and a column."""
        r, c = self._moments(matrix)
        steps = self.batch.steps[matrix.tensor]
        weight = 1 - self.k.beta2**steps if self.space.corrects_bias and steps else 1.0
        mean = c.mean().clamp_min(self.floor**2)
        usual = (mean / weight).maximum(_median(by_output)).maximum(_median(by_input))
        largest = r.amax() * (c.amax() / mean) / weight
        limit = SPIKE_TOTALS * len(r) * len(c) * usual + SPIKE_ENTRIES * largest
        peak = (len(c) * by_output.amax()).minimum(len(r) * by_input.amax())
        return limit.where(peak > limit, torch.inf)

    def _surge_limit(self, c: Tensor, by_output: Tensor, by_input: Tensor) -> Tensor:
        """Of each Gᵢⱼ², or infinity if there is no surge."""
        mean = c.mean()
        surges = _median(by_output).minimum(_median(by_input)) > SURGE * mean
        return (SURGE * mean).where(
            surges & (mean > self.floor**2) & (self.k.moment_old < 1), torch.inf
        )

    def _held(self) -> Iterator[tuple[int, Matrix]]:
        return (each for each in enumerate(self.space.matrices) if each[1].rows)

    def _coefficients(self, matrix: Matrix) -> Coefficients:
        seeding = self.batch.steps[matrix.tensor] == 0 and not self.space.corrects_bias
        return self.k.seeding() if seeding else self.k

    def _view(self, matrix: Matrix, tensors: list[Tensor]) -> Tensor:
        shape, strides = (matrix.rows, matrix.columns), (matrix.row_stride, 1)
        return _in_memory(tensors[matrix.tensor], matrix.start, shape, strides)

    def _moments(self, matrix: Matrix) -> tuple[Tensor, Tensor]:
        r, c = (self.batch.state[name][matrix.tensor] for name in self.space.moment_names[:2])
        return (
            _in_memory(r, matrix.r_at, (matrix.outputs,), (1,)),
            _in_memory(c, matrix.c_at, (matrix.inputs,), (1,)),
        )

    def _direction(self, matrix: Matrix) -> Tensor:
        flat = self.space.directions.narrow(0, matrix.direction_at, matrix.rows * matrix.columns)
        return flat.view(matrix.rows, matrix.columns)

    def _gradient(self, matrix: Matrix) -> Tensor:
        x, grad = (self._view(matrix, each) for each in (self.batch.params, self.batch.grads))
        return effective_gradients([x], [grad], self.k)[0]

    def _new_momentum(self, matrix: Matrix, grad: Tensor) -> Tensor:
        previous = self._view(matrix, self.batch.state[MOMENTUM]).to(grad.dtype)
        k = self._coefficients(matrix)
        momentum = previous.mul_(k.beta).add_(grad, alpha=k.one_minus_beta)
        flush([momentum], self.floor)
        return momentum

    def _nesterov(self, index: int, matrix: Matrix) -> Tensor:
        bound = self.space.bounds[index]
        grad = self._gradient(matrix).clamp_(-bound, bound)
        momentum = self._new_momentum(matrix, grad)
        self._store(matrix, self.batch.state[MOMENTUM], momentum)
        return grad.lerp_(momentum, self._coefficients(matrix).beta)

    def _scaled(self, matrix: Matrix, values: Tensor) -> Tensor:
        by_row = self.space.scales.narrow(0, matrix.rows_at, matrix.rows)
        by_column = self.space.scales.narrow(0, matrix.columns_at, matrix.columns)
        return (values * by_row[:, None]).mul_(by_column)

    def _set_means(self, matrix: Matrix, squares: Tensor) -> None:
        by_row = self.space.squares.narrow(0, matrix.rows_at, matrix.rows)
        by_column = self.space.squares.narrow(0, matrix.columns_at, matrix.columns)
        by_row.copy_(squares.mean(dim=1))
        by_column.copy_(squares.sum(dim=0) / matrix.all_rows)

    def _move(self, matrix: Matrix, direction: Tensor) -> None:
        """Overwrites `direction`."""
        k = self.k
        x = self._view(matrix, self.batch.params).to(direction.dtype)
        x.mul_(1 - k.lr * k.decoupled_decay).sub_(direction.mul_(k.gain * k.lr))
        self._store(matrix, self.batch.params, x)

    def _store(self, matrix: Matrix, tensors: list[Tensor], value: Tensor) -> None:
        """A tensor that is not rounded was its own working copy."""
        stored = self._view(matrix, tensors)
        if is_rounded(stored.dtype):
            rows, columns = (torch.arange(size, device=stored.device) for size in stored.shape)
            places = rows[:, None] * matrix.row_stride + columns
            x, step = self._view(matrix, self.batch.params), self.batch.steps[matrix.tensor]
            rounding.store(stored, value, rounding.noise_at(places, x, step, matrix.position))


def _in_memory(
    tensor: Tensor, start: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    return tensor.detach().as_strided(shape, strides, int(tensor.storage_offset()) + start)


def _median(squares: Tensor) -> Tensor:
    """The lower median of those that are not zero, or zero. Nothing waits for the device."""
    rank = squares.count_nonzero() // 2
    return squares.sort(descending=True).values.gather(0, rank[None])[0]
