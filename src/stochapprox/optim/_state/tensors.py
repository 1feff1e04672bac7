"""One parameter's state: a step count, and the tensors that its rule's `state_forms` describes."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from stochapprox._modes import MOMENTUM
from stochapprox.optim._distributed import sampling, shards
from stochapprox.optim._formats import FORMATS
from stochapprox.optim._formats.codes import Codes
from stochapprox.optim._formats.floats import Extent, Floats
from stochapprox.optim._kernels import backends
from stochapprox.optim._kernels.batch import memory_order
from stochapprox.optim._rules.automatic_rate import SAMPLE, SAMPLE_ROWS
from stochapprox.optim._rules.choice import RULES
from stochapprox.optim._rules.rule import UpdateRule

State = dict[str, Any]

_CODES = [each for each in FORMATS.values() if isinstance(each, Codes)]
# Any other entry, such as a subclass's, is left alone.
_NAMES = dict.fromkeys(
    [MOMENTUM]
    + [name for rule in RULES for name in rule.STATE]
    + [name for codes in _CODES for name in codes.TENSORS]
)


@torch.no_grad()
def new_state(param: Tensor, rule: UpdateRule) -> State:
    """Zeros laid out like the parameter. Step 0 means that no gradient has seeded them yet."""
    state: State = {"step": 0}
    for name, (extent, shape, dtype) in rule.state_forms(param).items():
        if extent is Extent.ELEMENT:
            state[name] = torch.zeros_like(param, dtype=dtype)
        elif extent is Extent.COLUMN and not shards.is_sharded(param):
            order = memory_order(param)
            empty = torch.empty_permuted(shape, order, dtype=dtype, device=param.device)
            state[name] = empty.zero_()
        else:
            by_rows = extent is Extent.ROW and shards.is_cut_by_rows(param)
            state[name] = shards.short_zeros(shape, dtype, param, by_rows)
    return state


def unseeded(state: State) -> bool:
    """Whether the host knows so. A count that is kept on the device is never read here."""
    step = state.get("step")
    return isinstance(step, int) and step == 0


def counted_on_host(state: State) -> State:
    """The state with its step count as an int."""
    step = state.get("step")
    return state | {"step": int(step)} if isinstance(step, Tensor) else state


def counted_on(device: torch.device, state: State) -> State:
    """The state with its step count as a tensor on `device`."""
    step = state["step"]
    if isinstance(step, Tensor) and step.device == device and step.dtype == torch.int64:
        return state
    return state | {"step": torch.full((), int(step), device=device)}


def momentum_of(state: State, param: Tensor, rule: UpdateRule, backend: backends.Backend) -> Tensor:
    """As floats, which may be the state's own."""
    momentum: Tensor = rule.codes.read(state, param, backend) if rule.codes else state[MOMENTUM]
    return momentum


def mismatch(state: State, param: Tensor, rule: UpdateRule) -> str | None:
    """Why `state` cannot serve `param` under this rule, or None if it can."""
    if problem := rule.problem(param):
        return f"it {problem}"
    forms = _as_stored(state, param, rule).state_forms(param)
    held = [name for name in _NAMES if name in state]
    if set(held) != forms.keys():
        return (
            f"its settings, in {rule}, keep {list(forms)}, but the state holds "
            f"{held or list(state)}"
        )
    if not _is_count(state.get("step")):
        return f"its step count is {state.get('step')!r}"
    expected = SAMPLE_ROWS, sampling.size(param)
    if SAMPLE in state and getattr(state[SAMPLE], "shape", None) != expected:
        return f"its {SAMPLE} is not a tensor of shape {expected}"
    for name, (_, shape, dtype) in forms.items():
        tensor = state[name]
        if not isinstance(tensor, Tensor) or tensor.layout != torch.strided:
            return f"its {name} is not a dense tensor"
        if tensor.shape != shape:
            return f"its {name} has shape {tuple(tensor.shape)}, where {tuple(shape)} is needed"
        kind = tensor.is_complex(), tensor.is_floating_point()
        if kind != (dtype.is_complex, dtype.is_floating_point):
            codes = [each for each in _CODES if tensor.dtype == each.CODE_DTYPE]
            hint = "".join(f"; such codes go with a {each.TENSORS[-1]}" for each in codes)
            return f"its {name} is {tensor.dtype}, where {dtype} is needed{hint}"
        if shards.is_sharded(tensor) and not shards.is_sharded(param):
            return f"its {name} is sharded, and the parameter is not"
    return None


def _as_stored(state: State, param: Tensor, rule: UpdateRule) -> UpdateRule:
    """The rule, with the codes that the state has, or without any: each converts to the others."""
    codes = next((each for each in _CODES if each.holds(state)), None)
    return rule if codes == rule.codes else replace(rule, storage=codes or Floats(param.dtype))


def _is_count(step: object) -> bool:
    if isinstance(step, Tensor):
        return step.ndim == 0
    return isinstance(step, int) and step >= 0


def matches_layout(state: State, param: Tensor, rule: UpdateRule) -> bool:
    """Whether fitting state is still in step with a parameter that may have been converted."""
    if _as_stored(state, param, rule) is not rule:
        return False
    for name, form in rule.state_forms(param).items():
        tensor = state[name]
        if tensor.dtype != form.dtype or tensor.device != param.device:
            return False
        if shards.is_sharded(tensor) != shards.is_sharded(param):
            return False
        if form.extent is Extent.ELEMENT and not _laid_out_like(tensor, param):
            return False
    return True


def _laid_out_like(tensor: Tensor, param: Tensor) -> bool:
    if shards.layout(tensor) != shards.layout(param):
        return False
    if tensor.stride() == param.stride():
        return True
    return tensor.stride() == torch.empty_like(param, device="meta").stride()  # it has gaps


@torch.no_grad()
def refitted(state: State, param: Tensor, rule: UpdateRule) -> State:
    """A copy of fitting state, in the parameter's present device, dtype and layout."""
    fresh = new_state(param, rule)
    state = counted_on_host(state)
    others = {name: value for name, value in state.items() if name not in _NAMES}
    if SAMPLE in others:
        others[SAMPLE] = others[SAMPLE].to(param.device, torch.float32, copy=True)
    stored = _as_stored(state, param, rule)
    if stored is not rule:
        portable = backends.load("portable")
        state = state | {MOMENTUM: momentum_of(state, param, stored, portable)}
        if rule.codes:
            values = shards.cut_like(state[MOMENTUM], param).to(param.device, torch.float32)
            rule.codes.write(values, fresh, state["step"] - 1, shards.real_offset(param), portable)
            state |= {name: fresh[name] for name in rule.codes.TENSORS}
    for name in rule.state_forms(param):
        fresh[name].copy_(shards.cut_like(state[name], fresh[name]))
    return fresh | others
