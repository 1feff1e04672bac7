"""From tensors as users have them to those that a rule is planned on. From the outside in:

    sparse gradients → their rows
    DTensors         → this process's shards, or else gathered copies
    codes            → a float32 momentum, unless the kernel reads them
    complex numbers  → pairs of real ones
    gaps and orders  → dense copies

Each adapter takes a `Plan` and is one. A step pays only for those that its tensors need.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM
from stochapprox.optim._distributed import shards
from stochapprox.optim._formats.codes import Codes
from stochapprox.optim._formats.floats import Extent, StateForm
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import Batch, Step, has_plain_memory, memory_order, real_view
from stochapprox.optim._kernels.spec import Coefficients
from stochapprox.optim._rules.rule import Context, UpdateRule

Plan = Callable[[Batch], Step]


class Route(NamedTuple):
    """What decides a parameter's adapters. Every process finds the same."""

    is_sparse: bool
    is_gathered: bool
    is_decoded: bool
    is_reordered: bool  # such a parameter may be copied, so it must not join a long batch

    @staticmethod
    def of(rule: UpdateRule, backend: str, param: Tensor, grad: Tensor) -> "Route":
        codes = rule.codes
        is_gathered = shards.is_sharded(param) and not (
            rule.takes_shards(param) and (codes is None or shards.holds_whole_rows(param))
        )
        is_decoded = codes is not None and not (
            backends.load(backend).FUSED
            and param.is_contiguous()
            and codes.fits_kernels([*rule.stretches(param), param.shape[param.ndim > 1 :].numel()])
        )
        is_plain = not (grad.is_sparse or shards.is_sharded(param))
        is_reordered = is_plain and not (param.is_contiguous() and grad.is_contiguous())
        return Route(grad.is_sparse, is_gathered, is_decoded, is_reordered)


def adapted(
    plan_rule: Callable[..., Step],
    rule: UpdateRule,
    route: Route,
    context: Context,
    example: Tensor,
) -> Step:
    """The step for a batch of parameters like `example`. It is planned when it first runs."""
    plan: Plan = partial(plan_rule, context=context)
    plan = partial(_dense, plan, rule, rule.state_forms(example))
    if example.is_complex():
        plan = partial(_mapped, plan, lambda batch: batch.map(real_view))
    if route.is_decoded and rule.codes:
        plan = partial(_decoded, plan, rule.codes, context)
    if route.is_gathered:
        plan = partial(_gathered, plan)
    elif shards.is_sharded(example):
        plan = partial(_mapped, plan, lambda batch: batch.map(shards.local))
    if route.is_sparse:
        return partial(_step_rows, plan, rule.state_forms(example))
    return _when_first_run(plan)


def _when_first_run(plan: Plan) -> Step:
    """So that an adapter need not make its copies just to show them to the plan."""
    planned: Step | None = None

    def step(batch: Batch, k: Coefficients) -> None:
        nonlocal planned
        planned = planned or plan(batch)
        planned(batch, k)

    return step


def _mapped(plan: Plan, views: Callable[[Batch], Batch], example: Batch) -> Step:
    inner = plan(views(example))
    return lambda batch, k: inner(views(batch), k)


def _step_rows(plan: Plan, forms: dict[str, StateForm], batch: Batch, k: Coefficients) -> None:
    """As in `torch.optim.SparseAdam`, the other rows stay as they are. The shapes never repeat."""
    grads = [grad.coalesce() for grad in batch.grads]
    rows = [grad.indices()[0] for grad in grads]

    def gather(tensors: list[Tensor]) -> list[Tensor]:
        return [tensor.index_select(0, own) for tensor, own in zip(tensors, rows, strict=True)]

    by_rows = [name for name, form in forms.items() if form.extent is not Extent.COLUMN]
    state = batch.state | {name: gather(batch.state[name]) for name in by_rows}
    params = gather(batch.params)
    touched = Batch(params, [grad.values() for grad in grads], state, batch.steps, params)
    plan(touched)(touched, k)
    for tensors, copies in [(batch.params, params), *((batch.state[x], state[x]) for x in by_rows)]:
        for tensor, own, copy in zip(tensors, rows, copies, strict=True):
            tensor.index_copy_(0, own, copy)


def _gathered(plan: Plan, _: Batch) -> Step:
    """Every process steps the whole of each parameter, and keeps its own shard."""
    inner = _when_first_run(plan)

    def step(batch: Batch, k: Coefficients) -> None:
        gathered = batch.map(lambda tensor: shards.whole(tensor).contiguous())
        inner(replace(gathered, wholes=gathered.params), k)
        for shard, result in zip(batch.written, gathered.written, strict=True):
            shards.local(shard).copy_(shards.local(shards.cut_like(result, shard)))

    return step


def _decoded(plan: Plan, codes: Codes, context: Context, example: Batch) -> Step:
    inner = _when_first_run(plan)
    copies = codes.plan_copies(example, context.backend, context.scratch)

    def step(batch: Batch, k: Coefficients) -> None:
        momenta = copies.read(batch)
        others = {name: each for name, each in batch.state.items() if name not in codes.TENSORS}
        inner(replace(batch, state=others | {MOMENTUM: momenta}), k)
        copies.write(batch, momenta)

    return step


def _dense(plan: Plan, rule: UpdateRule, forms: dict[str, StateForm], example: Batch) -> Step:
    """A kernel takes each of a parameter's tensors as one stretch of memory, in the same order."""
    if all(map(_is_dense, example.tensors + example.directions)):
        return plan(example)
    ordered = {
        name for name, form in forms.items() if form.extent in (Extent.ELEMENT, Extent.COLUMN)
    }
    copied = []  # each by its column and its place in that
    for index, param in enumerate(example.params):
        order: list[int] = list(range(param.ndim))
        own = [column[index] for column in _columns(example)]
        in_order = [True] * (len(own) - len(example.state)) + [x in ordered for x in example.state]
        if not param.is_contiguous() and rule.takes_memory_order(param):
            as_it_lies = memory_order(param)
            alike = (each for each, follows in zip(own, in_order, strict=True) if follows)
            if all(_is_dense(each.permute(as_it_lies)) for each in alike):
                order = as_it_lies
        for column, (tensor, follows) in enumerate(zip(own, in_order, strict=True)):
            if not _is_dense(tensor.permute(order) if follows else tensor):
                copied.append((column, index))
    if not copied:
        return plan(example)
    inner = _when_first_run(plan)

    def step(batch: Batch, k: Coefficients) -> None:
        dense = batch.map(lambda tensor: tensor)
        originals, copies = _columns(batch), _columns(dense)
        for column, index in copied:
            tensor = originals[column][index]
            empty = torch.empty(tensor.shape, dtype=tensor.dtype, device=tensor.device)
            copies[column][index] = empty.copy_(tensor)
        inner(dense, k)
        for original, result in zip(batch.written, dense.written, strict=True):
            if result is not original:
                original.copy_(result)

    return step


def _columns(batch: Batch) -> list[list[Tensor]]:
    read = [batch.grads, batch.directions] if batch.directions else [batch.grads]
    return [batch.params, *read, *batch.state.values()]


def _is_dense(tensor: Tensor) -> bool:
    return has_plain_memory(tensor) and tensor.is_contiguous()
