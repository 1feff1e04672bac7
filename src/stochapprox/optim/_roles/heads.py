"""Find a model's output layers, from the widths that its layers give and take."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from stochapprox.optim._roles import classify
from stochapprox.optim._roles.classify import LAYERS, MAX_PIXEL_CHANNELS, Kind, Place

_FILTERS = classify.CONVOLUTIONS + classify.TRANSPOSED_CONVOLUTIONS


def find(model: nn.Module, places: dict[Tensor, list[Place]]) -> set[Tensor]:
    """Their parameters. There may be none, as in a backbone, or one that reuses its embedding."""
    for module in model.modules():  # the model may be wrapped, as by DistributedDataParallel
        getter = getattr(module, "get_output_embeddings", None)
        if callable(getter) and isinstance(head := getter(), nn.Module):
            return set(head.parameters())
    layers: list[nn.Module] = [module for module in model.modules() if isinstance(module, LAYERS)]
    if not layers:
        return _last_bare_matrix(places)
    dead_ends = _dead_ends(model, layers, places)
    heads: set[Tensor] = {param for layer in dead_ends for param in layer.parameters()}
    if _is_an_output(layers[-1], model, places, has_another=bool(dead_ends)):
        heads |= set(layers[-1].parameters())
    return heads


def _last_bare_matrix(places: dict[Tensor, list[Place]]) -> set[Tensor]:
    """Of a network that is written with plain parameters. A recurrent layer's are not outputs."""
    matrices = [param for param in places if classify.is_matrix(param.shape)]
    is_bare = len(matrices) > 1 and places[matrices[-1]][0].is_bare
    return set(matrices[-1:]) if is_bare and not places[matrices[-1]][0].in_block else set()


def _dead_ends(
    model: nn.Module, layers: list[nn.Module], places: dict[Tensor, list[Place]]
) -> list[nn.Linear]:
    """The linear layers whose outputs no layer can take."""
    taken = _widths_taken(model)
    given = Counter(map(_outputs, layers))
    joins = taken - {getattr(layers[0], "in_features", None)}  # that one is the model's own input
    channels = {each.in_channels for each in layers if isinstance(each, _FILTERS)}

    def is_taken(width: int) -> bool:
        joined = any(width + other in joins for other in given - Counter([width]))
        as_a_picture = any(
            width > count > MAX_PIXEL_CHANNELS and width % count == 0 for count in channels
        )
        return width in taken or joined or as_a_picture

    return [
        place.module
        for place, *_ in places.values()
        if isinstance(place.module, nn.Linear) and len(place.shape) == 2 and not place.in_block
        if not (is_taken(place.module.out_features) or classify.layout_of(place).parts)
    ]


def _is_an_output(
    last: nn.Module, model: nn.Module, places: dict[Tensor, list[Place]], has_another: bool
) -> bool:
    """The last layer that a model registers is, unless it leads back into the network."""
    lists = [module for module in model.modules() if isinstance(module, nn.ModuleList)]
    blocks = [block for each in lists for block in each if block is not last]
    if any(last is module for block in blocks for module in block.modules()):
        return False
    tables = [own[0] for own in places.values() if classify.kind_of(own[0]) == Kind.EMBEDDING]
    if any(_outputs(last) == table.shape[-1] != table.shape[0] for table in tables):
        return False
    return not (has_another and _outputs(last) in _widths_taken(model))


def _outputs(layer: Any) -> int:
    count: int = layer.out_features if isinstance(layer, nn.Linear) else layer.out_channels
    return count


def _widths_taken(model: nn.Module) -> set[int]:
    names = "in_features", "in_channels", "input_size", "embed_dim"
    widths = (getattr(module, name, None) for module in model.modules() for name in names)
    return {width for width in widths if isinstance(width, int)}
