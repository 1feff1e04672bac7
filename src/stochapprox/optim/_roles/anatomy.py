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
    for path, holder in modules.items():
        # A parametrization, such as weight_norm, moves a layer's weight into a module of its own.
        owner = f".{path}".partition(".parametrizations.")[0].removeprefix(".")
        parent = modules[owner.rpartition(".")[0]] if owner else None
        for name, param in holder.named_parameters(path, recurse=False):
            place = Place(name, param.shape, modules[owner], parent, holder)
            found.setdefault(param, []).append(place)
    return found


def kinds(places: dict[Tensor, list[Place]], head: nn.Module | None) -> dict[Tensor, Kind]:
    found = {param: min(map(classify.kind_of, own)) for param, own in places.items()}
    in_head = set() if head is None else set(head.parameters())
    return {x: min(kind, Kind.HEAD) if x in in_head else kind for x, kind in found.items()}


def has_tied_embedding(places: dict[Tensor, list[Place]]) -> bool:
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


def find_head(model: nn.Module, outside_blocks: bool = False) -> nn.Module | None:
    """With `outside_blocks`, a model that ends inside one of a list of blocks has none."""
    for module in model.modules():  # the model may be wrapped, as by DistributedDataParallel
        getter = getattr(module, "get_output_embeddings", None)
        if callable(getter) and isinstance(head := getter(), nn.Module):
            return head
    layers = [module for module in model.modules() if isinstance(module, classify.LAYERS)]
    last = layers[-1] if layers else None
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = [block for each in lists for block in each if block is not last]
    if outside_blocks and any(last is module for block in blocks for module in block.modules()):
        return None
    return last
