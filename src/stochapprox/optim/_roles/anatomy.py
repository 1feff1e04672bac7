"""What a model's modules say of its parameters."""

from fnmatch import fnmatchcase

import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from stochapprox.optim._roles import classify
from stochapprox.optim._roles.classify import Kind, Place


def places(model: nn.Module) -> dict[Tensor, list[Place]]:
    """A tied parameter has several."""
    found: dict[Tensor, list[Place]] = {}
    modules = dict(model.named_modules())
    in_blocks = _in_blocks(model)
    for path, holder in modules.items():
        # A parametrization, such as weight_norm, moves a layer's weight into a module of its own.
        owner = f".{path}".partition(".parametrizations.")[0].removeprefix(".")
        parent = modules[owner.rpartition(".")[0]] if owner else None
        for name, param in holder.named_parameters(path, recurse=False):
            place = Place(name, param.shape, modules[owner], parent, holder, holder in in_blocks)
            found.setdefault(param, []).append(place)
    return found


def _in_blocks(model: nn.Module) -> set[nn.Module]:
    """A block is a module of the model's own making, in a list or a sequence."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList | nn.Sequential)]
    plain = (nn.Sequential, *classify.LAYERS)
    blocks = [block for each in lists for block in each if not isinstance(block, plain)]
    return {module for block in blocks if block is not None for module in block.modules()}


def kinds(
    places: dict[Tensor, list[Place]], embeddings: set[Tensor], heads: set[Tensor]
) -> dict[Tensor, Kind]:
    stated = dict.fromkeys(heads, Kind.HEAD) | dict.fromkeys(embeddings, Kind.EMBEDDING)
    return {
        param: min(stated.get(param, Kind.HIDDEN), *map(classify.kind_of, own))
        for param, own in places.items()
    }


def has_tied_embedding(places: dict[Tensor, list[Place]], kinds: dict[Tensor, Kind]) -> bool:
    """Hidden layers that lead to no output layer must end in a product with the embedding."""
    matrices = [kind for param, kind in kinds.items() if param.ndim == 2]
    if Kind.HIDDEN in matrices and not {Kind.HEAD, Kind.OUTER} & set(matrices):
        return True
    return any(
        len({isinstance(place.module, classify.EMBEDDINGS) for place in own}) > 1
        for own in places.values()
    )


def spans_all_processes(model: nn.Module) -> bool:
    wrappers = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    if len(wrappers) != 1 or wrappers[0].process_group.size() != dist.get_world_size():
        return False
    (wrapper,) = wrappers
    all_inside = set(wrapper.parameters()) == set(model.parameters())
    return all_inside and not wrapper.parameters_to_ignore


def declared_undecayed(model: nn.Module) -> set[Tensor]:
    """timm's convention: a module's `no_weight_decay()` lists names or patterns within it."""
    return {
        param
        for module in model.modules()
        if callable(declare := getattr(module, "no_weight_decay", None))
        for pattern in declare()
        for name, param in module.named_parameters()
        if fnmatchcase(f"{name}.", f"{pattern}.*")
    }
