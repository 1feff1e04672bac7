"""BCOS with AdamW's signature, defaults and group keys."""

from collections.abc import Iterable
from typing import Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from stochapprox.optim._bcos import BCOS
from stochapprox.optim._release.release import active_release
from stochapprox.optim._settings import Group

_RULE = {"mode": "adam", "block": "coordinate", "signal_fraction": False, "direction": None}


class DropInBCOS(BCOS):
    """Takes the place of `torch.optim.AdamW`, at the same settings, with half of its state.

    This is `BCOS` in mode "adam". A vector takes AdamW's own step. A matrix keeps the momentum m,
    but of the second moment only the mean r of each row and c of each column:

        v = β₂·rᵢ·cⱼ / mean(c) + (1 − β₂)·g²
        n = β₁·m + (1 − β₁)·g
        x ← (1 − αλ)·x − α·clip(n̂ / (√v̂ + ε), ±2)

    r and c are those of the previous step, and hats are Adam's bias corrections. n is Nesterov's
    momentum, which wins back what the coarser v loses at high learning rates.

    `load_state_dict` also takes AdamW's checkpoints. A sparse gradient steps only the rows that it
    has, as in `torch.optim.SparseAdam`.

    Parameters
    ----------
    params, lr, betas, eps, weight_decay, maximize
        As in `torch.optim.AdamW`.
    amsgrad, differentiable : bool
        True is refused.
    foreach, capturable, fused : bool, optional
        The kernel is chosen by `backend` alone. As with AdamW, GradScaler leaves its work to the
        GPU kernel only if `fused` is true.
    state_dtype, backend
        As in `BCOS`.

    References
    ----------
    I. Loshchilov and F. Hutter (2019), "Decoupled Weight Decay Regularization", arXiv:1711.05101.

    N. Shazeer and M. Stern (2018), "Adafactor: Adaptive Learning Rates with Sublinear Memory Cost",
    arXiv:1804.04235.

    T. Dozat (2016), "Incorporating Nesterov Momentum into Adam", ICLR workshop.

    Examples
    --------
    >>> import torch
    >>> from stochapprox.optim import DropInBCOS as AdamW
    >>> model = torch.nn.Linear(4, 3)
    >>> optimizer = AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), fused=True)
    >>> model(torch.ones(8, 4)).square().mean().backward()
    >>> optimizer.step()
    >>> optimizer.param_groups[0]["betas"]
    (0.9, 0.95)
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float | Tensor, float | Tensor] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_dtype: torch.dtype | str | None = None,
        backend: Literal["auto", "cpu", "triton", "portable"] = "auto",
    ) -> None:
        adamw_settings = {
            "lr": lr,
            # A configuration file's own kind of list would not load with `weights_only=True`.
            "betas": tuple(betas) if isinstance(betas, Iterable) else betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "foreach": foreach,
            "capturable": capturable,
            "differentiable": differentiable,
            "fused": fused,
            "decoupled_weight_decay": True,
        }
        self._set_up(
            params, adamw_settings | _RULE | {"state_dtype": state_dtype, "backend": backend}
        )

    def _check_new_group(self, group: Group) -> None:
        for name, value in (_RULE | {"factored": False}).items():
            if group.get(name, value) != value:
                raise ValueError(
                    f"a group has {name}={group[name]!r}, but DropInBCOS has only AdamW's rule, "
                    "whose settings would not suit another: give these groups to BCOS"
                )

    def _unscales_in_kernel(self) -> bool:
        # Lightning refuses to clip the gradients of an optimizer that unscales them itself.
        asked = self.defaults["fused"] or active_release(self)
        return bool(asked) and super()._unscales_in_kernel()
