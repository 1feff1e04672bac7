"""The stored form of the optimizer, and its translation from other BCOS implementations."""

from collections.abc import Mapping
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stochapprox._modes import MODES, MOMENTUM, SECOND_MOMENT, either, mode_named
from stochapprox.optim import _settings
from stochapprox.optim._formats import format_named
from stochapprox.optim._formats.codes import Codes
from stochapprox.optim._roles.classify import bare_name
from stochapprox.optim._rules.transformed import CALLABLE
from stochapprox.optim._settings import AUTOMATIC, USE_DROP_IN, Group, describe_param, param_names
from stochapprox.optim._state import from_adamw, tensors
from stochapprox.optim._state.tensors import State

# Kept in each group, because torch.distributed.checkpoint drops other top-level keys. Version 2
# added rules and formats. Version 3 adds `AutoBCOS`, and stores `state_dtype` by its name: that
# library refuses a dtype.
#
# It also asks an old checkpoint for every key of the new optimizer's. So no version may rename,
# reshape or add a state tensor or a setting, for settings that a release could already have.
FORMAT_VERSION = 3

_FOREIGN_SETTINGS = {"wd": "weight_decay", "weight_decouple": "decoupled_weight_decay"}
_FOREIGN_ONLY = ("foreach", "step")
_FOREIGN_STATE = {"m": MOMENTUM, "v": SECOND_MOMENT}


def storable(group: Group) -> Group:
    """With no value that `torch.load(weights_only=True)` would refuse."""
    saved = {name: _plain(value) for name, value in group.items()}
    if callable(saved["direction"]):
        saved["direction"] = CALLABLE
    storage = format_named(saved["state_dtype"])
    return saved | {"state_dtype": storage and storage.name, "format_version": FORMAT_VERSION}


def _plain(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_plain, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def stored_states(checkpoint: Any, groups: list[Group]) -> dict[int, State]:
    """The checkpoint's state with int step counts, and zeros where no gradient has come yet.

    torch.distributed.checkpoint expects state for every trainable parameter when it loads.
    """
    states = {key: tensors.counted_on_host(state) for key, state in checkpoint["state"].items()}
    for index, (saved, live) in enumerate(zip(checkpoint["param_groups"], groups, strict=True)):
        waiting = {
            key: param
            for key, param in zip(saved["params"], live["params"], strict=True)
            if not states.get(key) and param.requires_grad and not is_lazy(param)
        }
        if states and waiting:
            rule_of = _settings.rules(live, _settings.read(live, index)[0])
            states |= {key: tensors.new_state(p, rule_of[p]) for key, p in waiting.items()}
    return states


def own_settings(live: Group) -> Group:
    """The settings that loading leaves alone: they belong to this machine or this program."""
    names = ["backend", "param_names", "replicated"]
    if callable(live["direction"]):
        names.append("direction")
    return {name: live[name] for name in names if name in live}


def regrouped(checkpoint: Any, groups: list[Group]) -> list[Group]:
    """The optimizer's parameters, in the checkpoint's groups if it sorts the same names otherwise.

    `param_groups` may have given them other roles then, and their state suits only those.
    """
    saved_groups = [each for each in checkpoint.get("param_groups", []) if "format_version" in each]
    saved_names, names = (
        [list(map(bare_name, param_names(group))) for group in each]
        for each in (saved_groups, groups)
    )
    all_names = sorted(chain(*names))
    are_unique = all(names + saved_names) and len(set(all_names)) == len(all_names)
    if not are_unique or sorted(chain(*saved_names)) != all_names:
        return groups
    if set(map(frozenset, saved_names)) == set(map(frozenset, names)):
        return groups
    place_of = {
        name: (group, position)
        for group, own in zip(groups, names, strict=True)
        for position, name in enumerate(own)
    }
    result = []
    for own in saved_names:
        places = [place_of[name] for name in own]
        keys = "params", "param_names"
        result.append(places[0][0] | {key: [g[key][at] for g, at in places] for key in keys})
    return result


def read(checkpoint: Any, groups: list[Group]) -> tuple[list[Group], dict[Tensor, State]]:
    """Return the checkpoint's groups in today's format, and state fitted to the parameters.

    Raises ValueError if it does not fit `groups`. Changes neither argument.
    """
    if not {"state", "param_groups"} <= checkpoint.keys():
        raise ValueError(
            "an optimizer checkpoint has the keys 'state' and 'param_groups', but this has "
            f"{list(checkpoint)[:5]}: pass what optimizer.state_dict() returned"
        )
    for saved, live in zip(checkpoint["param_groups"], groups, strict=False):
        _check_class(saved, live)
    if len(checkpoint["param_groups"]) != len(groups):
        raise ValueError(
            f"the checkpoint has {len(checkpoint['param_groups'])} parameter groups and the "
            f"optimizer {len(groups)}: build the same kind of optimizer, with the same groups"
        )
    _check_order(checkpoint["param_groups"], groups)
    loaded_groups = []
    states = {}
    unclaimed = dict(checkpoint["state"])
    for index, (saved, live) in enumerate(zip(checkpoint["param_groups"], groups, strict=True)):
        is_adamw = from_adamw.is_adamw(saved)
        if is_adamw:
            saved = from_adamw.group(saved, live)
        _check_members(saved, live, index)
        saved_states = [unclaimed.pop(key, None) for key in saved["params"]]
        if "format_version" not in saved:
            saved, saved_states = _from_foreign(saved, saved_states, live, index)
        _check_format(saved, live, index)
        formats = [format_named(group.get("state_dtype")) for group in (saved, live)]
        if formats[0] == formats[1] or any(isinstance(each, Codes) for each in formats):
            saved = saved | {"state_dtype": live["state_dtype"]}  # codes are converted to it
        elif formats[0]:
            saved = saved | {"state_dtype": getattr(torch, formats[0].name)}
        merged = saved | own_settings(live) | {"params": live["params"]}
        rule_of = _settings.rules(merged, _settings.read(merged, index)[0])
        for param, state in zip(live["params"], saved_states, strict=True):
            if not state:
                continue
            if is_lazy(param):
                raise ValueError(
                    f"{describe_param(live, index, param)} has no shape yet: load the model first"
                )
            reason = from_adamw.mismatch(state, param) if is_adamw else None
            if is_adamw and not reason:
                state = from_adamw.state(state, param, rule_of[param])
            if reason := reason or tensors.mismatch(state, param, rule_of[param]):
                raise ValueError(
                    f"the checkpoint does not fit {describe_param(live, index, param)}: {reason}. "
                    "Use the model and the parameter order that it was saved with"
                )
            if not tensors.unseeded(state):
                states[param] = tensors.refitted(state, param, rule_of[param])
        kept = {name: value for name, value in saved.items() if name != "replicated"}
        loaded_groups.append(kept | {"format_version": FORMAT_VERSION})
    if unclaimed:
        raise ValueError(
            f"the checkpoint has state for {list(unclaimed)[:5]}, which none of its groups "
            "lists: it is damaged, so load another"
        )
    return loaded_groups, states


def _check_members(saved: Group, live: Group, index: int) -> None:
    if len(saved["params"]) != len(live["params"]):
        raise ValueError(
            f"parameter group {index} has {len(saved['params'])} parameters in the checkpoint and "
            f"{len(live['params'])} in the optimizer: use the groups that it was saved with"
        )


def _check_class(saved: Group, live: Group) -> None:
    """Schedulers that were built on one class's keys would fail on the other's."""
    if (AUTOMATIC in saved) != (AUTOMATIC in live):
        raise ValueError(
            "AutoBCOS's lr multiplies a rate, where that of other optimizers is one, so neither "
            "loads the other's checkpoints: use the class that wrote it, or load the weights alone"
        )
    if "betas" in saved and "betas" not in live:
        raise ValueError(
            "the checkpoint has AdamW's 'betas', and was not written by a BCOS optimizer. "
            f"{USE_DROP_IN}, which loads it; or load the model's weights alone"
        )
    if "betas" in live and "betas" not in saved:
        raise ValueError(
            "DropInBCOS loads its own checkpoints and AdamW's, but this one has no 'betas' (its "
            f"settings are {sorted(saved)}): load it into the class that wrote it"
        )


def _check_order(saved_groups: list[Group], groups: list[Group]) -> None:
    """Wrappers prefix names, so names that differ are fine; the same names reordered are not."""
    saved_names = [name for group in saved_groups for name in param_names(group)]
    names = [name for group in groups for name in param_names(group)]
    if saved_names != names and sorted(saved_names) == sorted(names):
        moved = next(name for name, other in zip(names, saved_names, strict=True) if name != other)
        raise ValueError(
            f"parameter {moved!r} has another position in the checkpoint: list the groups and "
            "parameters in the order that they were saved in"
        )


def _check_format(saved: Group, live: Group, index: int) -> None:
    if saved["format_version"] not in range(1, FORMAT_VERSION + 1):
        raise ValueError(
            f"the checkpoint has format version {saved['format_version']!r}, and this stochapprox "
            f"reads versions up to {FORMAT_VERSION}: upgrade stochapprox"
        )
    had_callable = saved.get("direction") == CALLABLE
    if had_callable != callable(live["direction"]):
        raise ValueError(
            f"parameter group {index} was saved {'with' if had_callable else 'without'} a "
            "callable direction, which checkpoints do not store: build the optimizer with the "
            "same direction= before loading"
        )


def _from_foreign(
    saved: Group, saved_states: list[Any], live: Group, index: int
) -> tuple[Group, list[Any]]:
    """Translate from the authors' BCOS or pytorch-optimizer's. What they omit comes from `live`."""
    if "beta" not in saved or not _FOREIGN_SETTINGS.keys() & saved.keys():
        raise ValueError(
            f"parameter group {index} of the checkpoint was not written by a BCOS optimizer (its "
            f"settings are {sorted(saved)}): load the model's weights alone, and let BCOS start "
            "with fresh state"
        )
    plain = live["direction"] is None and not (live["signal_fraction"] or live.get("factored"))
    if live["block"] != "coordinate" or not plain:
        raise ValueError(
            "checkpoints of other BCOS implementations hold the plain algorithm's state: give "
            f"parameter group {index} block='coordinate', direction=None and signal_fraction=False"
        )
    group = {name: value for name, value in live.items() if name != "momentum"} | {"beta2": None}
    for name, value in saved.items():
        if name not in _FOREIGN_ONLY:
            group[_FOREIGN_SETTINGS.get(name, name)] = value
    if "beta2" in mode_named(group["mode"]).refuses:
        group["beta2"] = None  # they store it in every mode, even one that never reads it
    states = [state and _foreign_state(state, saved, live, index) for state in saved_states]
    return group, states


def _foreign_state(state: Mapping[str, Any], saved: Group, live: Group, index: int) -> State:
    held = tuple(name for name in _FOREIGN_STATE if name in state)
    ours = {_FOREIGN_STATE[name] for name in held}
    modes = [mode for mode in MODES.values() if mode.published and set(mode.state) == ours]
    if modes and mode_named(live["mode"]) not in modes:
        raise ValueError(
            f"parameter group {index} of the checkpoint holds the state {held} of another BCOS "
            f"implementation, which does not suit mode {live['mode']!r}: build the optimizer with "
            + either(modes)
        )
    # The authors count no steps; any state at all has been seeded.
    step = max(int(saved.get("step", 1)), 1)
    return {"step": step} | {_FOREIGN_STATE.get(name, name): state[name] for name in state}
