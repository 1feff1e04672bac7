"""What a parameter is for, from whatever is known of it.

A shape says little, a name more, and the module that holds the parameter most.
"""

import re
from dataclasses import dataclass
from enum import IntEnum, auto

import torch
from torch import nn

from stochapprox.optim._roles.layout import MatrixLayout

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
TRANSPOSED_CONVOLUTIONS = (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d)
LAYERS = (nn.Linear, *CONVOLUTIONS, *TRANSPOSED_CONVOLUTIONS)
EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)

# Each is matched against the whole of one component of a dotted name.
_WRAPPER = re.compile(r"module|_orig_mod|_\w+_wrapped_module|parametrizations|original\d*")
_TABLE = re.compile(
    r"(.*_)?emb.*|.*embed.*|wte|wpe|tokens?|.*_tokens?|pos|positions?|shared"
    r"|relative_attention_bias"
)
_OUTER_LAYER = re.compile(
    r"head|(?!conv_|multi_).*_head|classifier|score|qa_outputs|seq_relationship"
    r"|router|.*_router|shared_expert_gate|.*patch.*emb.*"
)
_OUTER_AT_THE_TOP = re.compile(r"fc|output")  # deeper down, these are hidden layers
_ANONYMOUS = re.compile(
    r"\d+|fc|linear|layer|proj|projection|decoder"
)  # its parent says what it is
_NORM_OR_BIAS = re.compile(r".*norm.*|ln_?\w?|(.*_)?bias(_.*)?", re.IGNORECASE)
_WEIGHT = re.compile(r".*(weight|proj|kernel|expert).*|w\w?\d*|w_.*", re.IGNORECASE)
# Not GPT-NeoX's "query_key_value", whose three parts alternate head by head.
_QUERY_KEY_VALUE = re.compile(r"(to_|w)?qkv(_proj)?|c_attn|in_proj_weight|w_pack", re.IGNORECASE)
# Vision models' names. Under the others, keys and values may have fewer heads than queries.
_EQUAL_THIRDS = re.compile(r"(to_)?qkv")
_TWO_PARTS = re.compile(r"gate_up(_proj)?|w12|w13|(to_|w)?kv(_proj)?", re.IGNORECASE)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "wo")

_MAX_PIXEL_CHANNELS = 4  # a filter with no more inputs is depthwise, or reads the image itself
_LONGEST_KERNEL = 7  # a last axis that is longer, of three, belongs to a stack of matrices
# A vocabulary is larger than any hidden layer's expansion: Llama's fused gate and up are 7 times.
_MIN_VOCABULARY, _MAX_EXPANSION = 10_000, 7


class Kind(IntEnum):
    """A parameter that sits in several places is the least of its kinds."""

    GAIN = auto()  # or an offset: of a norm, or a layer's bias
    EMBEDDING = auto()
    HEAD = auto()  # the model's output layer, which only `anatomy` can find
    OUTER = auto()  # another table or head, a router, or a filter on few channels
    HIDDEN = auto()  # a map between two hidden representations


@dataclass(frozen=True)
class Place:
    """What is known of where a parameter sits. Only `param_groups` sees the modules."""

    name: str  # may be empty
    shape: torch.Size
    module: nn.Module | None = None  # that computes with it
    parent: nn.Module | None = None  # of that module
    holder: nn.Module | None = None  # the module itself, or its parametrization

    @property
    def path(self) -> list[str]:
        """The name's components, as they would be without DDP, compilation and the like."""
        return [part for part in self.name.split(".") if not _WRAPPER.fullmatch(part)] or [""]

    @property
    def layer(self) -> list[str]:
        """A layer's name and its "weight", or a module's name and its bare parameter's."""
        return self.path[-2:]


def is_matrix(shape: torch.Size) -> bool:
    """Not a vector, even if it is shaped (C, 1, 1) to broadcast."""
    return len(shape) >= 2 and min(shape[0], shape[1:].numel()) > 1


def kind_of(place: Place) -> Kind:
    if _is_gain(place):
        return Kind.GAIN
    if isinstance(place.module, EMBEDDINGS):
        return Kind.EMBEDDING
    return Kind.OUTER if is_matrix(place.shape) and _is_outer(place) else Kind.HIDDEN


def layout_of(place: Place) -> MatrixLayout:
    """How to read a matrix, if it is to be a hidden one."""
    stacked = len(place.shape) == 3 and not _is_filter(place)
    axes = "in out" if _is_transposed(place) else "out in"
    layout = MatrixLayout(f"stack {axes}" if stacked else axes)
    if stacked and place.module is None:  # a name does not say which axis holds the outputs
        return layout
    _, outputs, inputs = layout.sizes(place.shape)
    return MatrixLayout(layout.axes, _parts(place, outputs, inputs))


def _is_gain(place: Place) -> bool:
    shape, holder = place.shape, place.holder
    if holder is None:
        return _matches(_NORM_OR_BIAS, place.layer) and "attention_bias" not in place.name
    if len(shape) < 2 or "bias" in place.name.rpartition(".")[2].split("_"):
        return True
    # By name, to catch other libraries' classes too, such as LlamaRMSNorm and LayerNorm2d.
    is_norm = any(kind.__name__.rstrip("123d").endswith("Norm") for kind in type(holder).__mro__)
    broadcasts = max(shape) == shape.numel()  # as one of shape (C, 1, 1) does
    return (is_norm or broadcasts) and not isinstance(holder, LAYERS)


def _is_outer(place: Place) -> bool:
    shape = place.shape
    if _has_an_outer_name(place) or _is_router(place):
        return True
    if place.module is None and _matches(_NORM_OR_BIAS, place.layer):
        return True  # as it is no gain, it is attention's table of biases
    if _is_filter(place):
        return shape[1] <= _MAX_PIXEL_CHANNELS
    if not place.name:
        return shape[0] >= _MIN_VOCABULARY and shape[0] > _MAX_EXPANSION * shape[1]
    # A bare parameter with another name is a learned table or constant.
    return not _matches(_WEIGHT, place.path[-1:])


def _has_an_outer_name(place: Place) -> bool:
    """Names further up say nothing: a module called "head" can hold whole hidden blocks."""
    *owners, _ = place.path
    if len(owners) == 1 and _matches(_OUTER_AT_THE_TOP, owners):
        return True
    names = place.path[-3:] if _matches(_ANONYMOUS, owners[-1:]) else place.layer
    may_be_a_table = not isinstance(place.module, LAYERS)
    return _matches(_OUTER_LAYER, names) or (may_be_a_table and _matches(_TABLE, names))


def _is_router(place: Place) -> bool:
    if type(place.module).__name__.endswith("Router"):
        return True
    return place.layer[0] == "gate" and place.shape[0] <= place.shape[1]  # an MLP's gate expands


def _is_filter(place: Place) -> bool:
    shape = place.shape
    if len(shape) != 3:
        return len(shape) > 3
    if place.module is not None:
        return isinstance(place.module, CONVOLUTIONS + TRANSPOSED_CONVOLUTIONS)
    if "expert" in place.name or "moe" in place.name:
        return False
    named_as_one = "conv" in place.name or place.path[-1] == "weight"
    return named_as_one or shape[1] <= _MAX_PIXEL_CHANNELS or shape[2] <= _LONGEST_KERNEL


def _is_transposed(place: Place) -> bool:
    """Transposed convolutions, Hugging Face's Conv1D and some experts store their inputs first."""
    module = place.module
    if module is None:
        return "c_attn" in place.name and place.shape[1] > place.shape[0]
    gate_up, down = (getattr(module, name, None) for name in ("gate_up_proj", "down_proj"))
    if isinstance(gate_up, torch.Tensor) and isinstance(down, torch.Tensor):
        return gate_up.shape[-2:] == (down.shape[-1], 2 * down.shape[-2])
    if isinstance(module, TRANSPOSED_CONVOLUTIONS) or type(module).__name__ == "Conv1D":
        return True
    return getattr(module, "is_transposed", None) is True


def _parts(place: Place, outputs: int, inputs: int) -> tuple[int, ...]:
    layer = place.layer
    if getattr(place.module, "is_concatenated", None) is False:  # its gate and up rows alternate
        return ()
    cross_attention = "c_attn" in layer and outputs == 2 * inputs  # GPT-2's has no query
    if (_matches(_TWO_PARTS, layer) or cross_attention) and outputs % 2 == 0:
        return (outputs // 2,) * 2
    if not _matches(_QUERY_KEY_VALUE, layer):
        return ()
    query = _query_width(place) or (None if _matches(_EQUAL_THIRDS, layer) else inputs)
    if query:
        key, odd = divmod(outputs - query, 2)
        if 0 < key <= query and not odd:
            return query, key, key
    return (outputs // 3,) * 3 if outputs % 3 == 0 else ()


def _query_width(place: Place) -> int | None:
    """The layer that follows attention has as many inputs as there are queries."""
    siblings = (getattr(place.parent, name, None) for name in _ATTENTION_OUTPUTS)
    return next((each.in_features for each in siblings if isinstance(each, nn.Linear)), None)


def _matches(pattern: re.Pattern[str], components: list[str]) -> bool:
    return any(map(pattern.fullmatch, components))
