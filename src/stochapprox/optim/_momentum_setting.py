"""A `BCOS` group's "momentum", which is PyTorch's usual name for β.

OneCycleLR and CyclicLR write it, and it then takes the place of "beta". Lightning logs it, so under
Lightning a group shows it too. For as long as the two are equal, it follows any change to "beta".
"""

import sys

import torch

from stochapprox.optim._settings import Group

_KEY = "momentum"
_READERS = ("lightning.pytorch", "pytorch_lightning")


class StoredEcho(float):
    """In what version 0.2 stored, a "momentum" of this type only showed "beta", and may lag it."""


StoredEchoKey = str
# ZeroRedundancyOptimizer's checkpoints hold the live groups.
torch.serialization.add_safe_globals(
    [
        (StoredEcho, "stochapprox.optim._momentum_key._Echo"),
        (StoredEchoKey, "stochapprox.optim._momentum_key._EchoKey"),
    ]
)


class MomentumSetting:
    def __init__(self) -> None:
        self._last_agreed: dict[int, object] = {}  # by group, the value that both keys last had

    def update(self, groups: list[Group], may_show: bool = True) -> None:
        for index, group in enumerate(groups):
            if "beta" not in group or not (_KEY in group or (may_show and _has_reader())):
                continue
            agreed = self._last_agreed.pop(index, None)
            if _KEY not in group or group[_KEY] == agreed or isinstance(group[_KEY], StoredEcho):
                group[_KEY] = group["beta"]
            if group[_KEY] == group["beta"]:
                self._last_agreed[index] = group[_KEY]

    def hide(self, groups: list[Group]) -> None:
        """Take back what `update` wrote. A distributed load asks its checkpoint for every key."""
        for group in groups:
            if _KEY in group and group[_KEY] is group.get("beta"):
                del group[_KEY]


def _has_reader() -> bool:
    return not sys.modules.keys().isdisjoint(_READERS)
