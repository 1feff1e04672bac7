"""Sort a model's parameters into the groups that train well."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from stochapprox._arguments import one_of
from stochapprox.optim import _summary
from stochapprox.optim._roles import anatomy, classify, heads
from stochapprox.optim._roles.classify import Kind
from stochapprox.optim._roles.layout import USE_FSDP2
from stochapprox.optim._rules.choice import EMBEDDING_GAIN, FACTORED_GAIN, HIDDEN_RULES
from stochapprox.optim._rules.transformed import SPECTRAL
from stochapprox.optim._settings import Group

Selection = str | nn.Module | Tensor | Iterable[str | nn.Module | Tensor] | None

# With row blocks every hidden row moves by about lr, as coordinates do in mode "c".
_SPECTRAL_GROUP = {"mode": "m", "block": "row", "direction": SPECTRAL, "signal_fraction": False}


class _PrintableGroups(list[Group]):
    model: nn.Module | None = None  # so that `AutoBCOS` can sort them further

    def __str__(self) -> str:
        return _summary.of_groups(self)

    def __reduce__(self) -> tuple[type, tuple[list[Group]]]:
        return type(self), (list(self),)  # `torch.load` appends only to plain lists


torch.serialization.add_safe_globals([_PrintableGroups])


def param_groups(
    model: nn.Module,
    *,
    direction: str | None = None,
    include: Selection = (),
    exclude: Selection = (),
    spectral: bool = False,
    head: Selection = None,
    embedding: Selection = (),
    no_decay: Selection = (),
) -> list[dict[str, Any]]:
    """Return parameter groups that exempt biases and norms from weight decay.

    Print the result for a table of what went where.

    Parameters
    ----------
    model : torch.nn.Module
        A tied weight is listed once. Frozen parameters are listed too, so they can be thawed.
    direction : {"whitened", "spectral"}, optional
        What hidden matrices and convolutions step along. One `lr` serves all the groups.

        "whitened" is the recipe for training from scratch. Fused weights are cut into their parts,
        and stacked experts into their matrices. Embeddings, heads, routers, and filters that are
        depthwise or read the image get the factored coordinate rule. What a module's
        `no_weight_decay()` names is exempt too. If `model` is a DistributedDataParallel, its
        processes share out the matrix products, and so must all take every step.

        "spectral" is Muon's direction, with row blocks. All else keeps the optimizer's settings.
    include, exclude : module, parameter, str, or a list of those
        Matrices that must get the direction, and that must not. A pattern such as "lm_head" or
        "layers.0.*.weight" matches any run of whole components of a name. `exclude` wins.
    spectral : bool
        The same as ``direction="spectral"``.
    head : the same kinds, optional
        The output layers. By default they are what the model's `get_output_embeddings()` returns,
        or else the layers whose outputs no other layer takes, and the last one.
    embedding, no_decay : the same kinds
        Further tables that are looked up by row, and further parameters to exempt from decay.

    Returns
    -------
    list of dict
        Groups with the direction first, and exempt parameters last. None is empty. They carry
        names, which error messages use.

    Examples
    --------
    >>> from torch import nn
    >>> model = nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8, bias=False), nn.Linear(8, 2))
    >>> print(param_groups(model, direction="whitened"))
    parameter  shape  rule               weight decay
    0.weight   8 × 4  whitened (out in)  default
    2.weight   2 × 8  factored (gain 4)  default
    0.bias     8      default mode       0.0
    1.weight   8      default mode       0.0
    2.bias     2      default mode       0.0
    <BLANKLINE>
    whitened: 32 (48.5%); factored: 16 (24.2%); default mode: 18 (27.3%)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"param_groups needs a torch.nn.Module, not {type(model).__name__}: pass the model "
            "itself rather than model.parameters()"
        )
    if direction is not None:
        one_of("direction", direction, (*HIDDEN_RULES, SPECTRAL))
    if spectral and direction in HIDDEN_RULES:
        raise ValueError(f"give direction={direction!r} or spectral=True, not both")
    direction = SPECTRAL if spectral else direction
    _check_shapes(model, direction)

    chosen = dict.fromkeys(_selected(model, "include", include), True)
    chosen |= dict.fromkeys(_selected(model, "exclude", exclude), False)
    tables, outputs = _selected(model, "embedding", embedding), _selected(model, "head", head)
    if (chosen or tables or outputs) and not direction:
        raise ValueError(
            "include, exclude, head and embedding choose what gets a direction: give direction= too"
        )
    places = anatomy.places(model)
    if head is None and direction:
        outputs = heads.find(model, places)
    kinds = anatomy.kinds(places, tables, outputs)
    undecayed = {param for param, kind in kinds.items() if kind == Kind.GAIN}
    undecayed |= _selected(model, "no_decay", no_decay)
    settings: dict[Tensor, Group] = {param: {} for param in places}
    if direction in HIDDEN_RULES:
        undecayed |= anatomy.declared_undecayed(model)
        settings = _recipe(model, direction, places, kinds, chosen)
    for param in undecayed:
        settings[param] |= {"weight_decay": 0.0}
    if direction == SPECTRAL:
        for param, (place, *_) in places.items():
            # As Muon is used: on every layer's weight, but for the embeddings and the head.
            is_inner_weight = kinds[param] > Kind.HEAD and "weight" in place.name
            if chosen.get(param, is_inner_weight) and classify.is_matrix(param.shape):
                settings[param] = _SPECTRAL_GROUP | settings[param]
    return _grouped(model, settings)


def _check_shapes(model: nn.Module, direction: str | None) -> None:
    for name, param in model.named_parameters():
        if nn.parameter.is_lazy(param):
            raise ValueError(f"parameter {name!r} has no shape yet: run the model once first")
    # By name, because importing that class is slow, and some builds of PyTorch lack it.
    if direction and any(type(m).__name__ == "FullyShardedDataParallel" for m in model.modules()):
        raise ValueError(
            f"the {direction} direction needs each weight's shape. Where a wrapper flattens them, "
            f"{USE_FSDP2}"
        )


def _grouped(model: nn.Module, settings: dict[Tensor, Group]) -> list[Group]:
    groups: dict[str, Group] = {}
    for name, param in model.named_parameters():
        empty = {"params": [], "param_names": [], **settings[param]}
        group = groups.setdefault(repr(settings[param]), empty)
        group["params"].append(param)
        group["param_names"].append(name)
    order = sorted(groups.values(), key=lambda g: (not g.get("direction"), "weight_decay" in g))
    printable = _PrintableGroups(order)
    printable.model = model
    return printable


def _selected(model: nn.Module, argument: str, selection: Selection) -> set[Tensor]:
    if isinstance(selection, str | nn.Module | Tensor) or not isinstance(selection, Iterable):
        selection = [] if selection is None else [selection]
    named: list[tuple[str, Tensor]] = list(model.named_parameters(remove_duplicate=False))
    found: set[Tensor] = set()
    for item in selection:
        if isinstance(item, str):
            matches = {param for name, param in named if fnmatchcase(f".{name}.", f"*.{item}.*")}
            if not matches:
                raise ValueError(
                    f"{argument} has the pattern {item!r}, which matches no parameter's name. It "
                    "must cover whole components, so use * for part of one"
                )
        elif isinstance(item, nn.Module | Tensor):
            matches = {item} if isinstance(item, Tensor) else set(item.parameters())
            if not matches <= {param for _, param in named}:
                raise ValueError(f"{argument} must be a submodule of the model, or its parameter")
        else:
            raise TypeError(
                f"{argument} takes modules, parameters, and patterns of names such as 'head', "
                f"not {item!r}"
            )
        has_matrix = any(classify.is_matrix(each.shape) for each in matches)
        if argument in ("include", "embedding") and not has_matrix:
            raise ValueError(
                f"{argument} has the pattern {item!r}, which matches only vectors. They keep "
                "their own rule, so leave it out"
            )
        found |= matches
    return found


def for_recipe(given: nn.Module | Iterable[Group]) -> list[Group]:
    """The whitened recipe's groups, from a model or from any result of `param_groups`."""
    if isinstance(given, nn.Module):
        return param_groups(given, direction="whitened")
    groups = list(given) if isinstance(given, Iterable) else [given]
    if all(isinstance(group, dict) and "direction" in group for group in groups):
        return groups
    model = getattr(given, "model", None)
    if model is None or any(group.get("direction") for group in groups):
        raise TypeError(
            "AutoBCOS must know which layers are embeddings and heads: pass it the model itself, "
            "not model.parameters(), or else param_groups(model, direction='whitened'). Put "
            "several models in an nn.ModuleList"
        )
    parts = []
    for group in groups:
        own = set(group["params"])
        for rule in param_groups(model, direction="whitened"):
            named = zip(rule["param_names"], rule["params"], strict=True)
            if shared := {name: param for name, param in named if param in own}:
                members = {"params": list(shared.values()), "param_names": list(shared)}
                parts.append(rule | group | members)
    return parts


def _recipe(
    model: nn.Module,
    direction: str,
    places: dict[Tensor, list[classify.Place]],
    kinds: dict[Tensor, Kind],
    chosen: dict[Tensor, bool],
) -> dict[Tensor, Group]:
    """`chosen` says whether the user gave a parameter the direction."""
    # Other embeddings are added to one that is also the head, and must not outgrow it.
    embedding_gain = FACTORED_GAIN if anatomy.has_tied_embedding(places, kinds) else EMBEDDING_GAIN
    sharing = {"replicated": True} if anatomy.spans_all_processes(model) else {}
    settings: dict[Tensor, Group] = {}
    for param, kind in kinds.items():
        is_matrix = classify.is_matrix(param.shape) and not param.is_complex()
        if is_matrix and chosen.get(param, kind == Kind.HIDDEN):
            layout = classify.layout_of(places[param][0])
            reading = {"layout": layout.axes, "parts": layout.parts}
            settings[param] = {"direction": direction} | reading | sharing
        elif is_matrix and kind != Kind.GAIN:
            gain = embedding_gain if kind == Kind.EMBEDDING else FACTORED_GAIN
            settings[param] = {"direction": None, "factored": True, "gain": gain}
        else:
            settings[param] = {"direction": None}
    return settings
