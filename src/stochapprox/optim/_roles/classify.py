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
_KNOWN_MODULES = (*LAYERS, *EMBEDDINGS, nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)

# Each is matched against the whole of one component of a dotted name.
_WRAPPER = re.compile(r"module|_orig_mod|_\w+_wrapped_module")
_PARAMETRIZATION = re.compile(r"parametrizations|original\d*")
_TABLE = re.compile(
    r"(.*_)?emb.*|.*embed.*|wte|wpe|tokens?|.*_tokens?|pos|positions?|shared"
    r"|relative_attention_bias"
)
_TOKEN_TABLE = re.compile(r"(tok.*_|word_|w_)?emb(ed|eddings?)?(_[wt].*)?|wte|w_e", re.IGNORECASE)
_OUTER_LAYER = re.compile(
    r"head|(?!conv_|multi_).*_head|classifier|score|qa_outputs|seq_relationship"
    r"|router|.*_router|shared_expert_gate|.*patch.*emb.*|(text|visual|image|audio)_projection"
)
_OUTER_AT_THE_TOP = re.compile(r"fc|output")  # deeper down, these are hidden layers
_ANONYMOUS = re.compile(
    r"\d+|fc|linear|layer|proj|projection|decoder"
)  # its parent says what it is
_NORM_OR_BIAS = re.compile(r".*norm.*|ln_?\w?|(.*_)?bias(_.*)?|A_log", re.IGNORECASE)
_WEIGHT = re.compile(r".*(weight|proj|kernel|expert).*|w\w?\d*|w_.*|[qkvor]\d?", re.IGNORECASE)
_BY_HEAD = re.compile(r"[qkvor]")  # XLNet's weights, whose axes are the width, heads and channels
# Not GPT-NeoX's "query_key_value", whose three parts alternate head by head.
_QUERY_KEY_VALUE = re.compile(r"(to_|w)?qkv(_proj)?|c_attn|in_proj_weight|w_pack", re.IGNORECASE)
# Vision models' names. Under the others, keys and values may have fewer heads than queries.
_EQUAL_THIRDS = re.compile(r"(to_)?qkv")
_TWO_PARTS = re.compile(r"gate_up(_proj)?|w12|w13|(to_|w)?kv(_proj)?", re.IGNORECASE)
_ATTENTION_OUTPUTS = ("o_proj", "out_proj", "wo")

MAX_PIXEL_CHANNELS = 4  # a filter with no more inputs is depthwise, or reads the image itself
_LONGEST_KERNEL = 7  # a last axis that is longer, of three, belongs to a stack of matrices
# A vocabulary is larger than any hidden layer's expansion: Llama's fused gate and up are 7 times.
_MIN_VOCABULARY, _MAX_EXPANSION = 10_000, 7


class Kind(IntEnum):
    """A parameter that sits in several places is the least of its kinds."""

    GAIN = auto()  # or an offset: of a norm, or a layer's bias
    EMBEDDING = auto()
    HEAD = auto()  # the model's output layer, which only `heads` can find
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
    in_block: bool = False  # whether that module is, or is inside, one of a list of blocks

    @property
    def is_bare(self) -> bool:
        """Whether it is a plain parameter of a module that is not one of PyTorch's layers."""
        return self.module is not None and not isinstance(self.module, _KNOWN_MODULES)

    @property
    def path(self) -> list[str]:
        parts = bare_name(self.name).split(".")
        return [part for part in parts if not _PARAMETRIZATION.fullmatch(part)] or [""]

    @property
    def layer(self) -> list[str]:
        """A layer's name and its "weight", or a module's name and its bare parameter's."""
        return self.path[-2:]


def bare_name(name: str) -> str:
    """As it would be without DistributedDataParallel, compilation and the like."""
    return ".".join(part for part in name.split(".") if not _WRAPPER.fullmatch(part))


def is_matrix(shape: torch.Size) -> bool:
    """Not a vector, even if it is shaped (C, 1, 1) to broadcast."""
    return len(shape) >= 2 and min(shape[0], shape[1:].numel()) > 1


def kind_of(place: Place) -> Kind:
    if _is_gain(place):
        return Kind.GAIN
    is_bare_table = (
        place.is_bare and is_matrix(place.shape) and _TOKEN_TABLE.fullmatch(place.path[-1])
    )
    if isinstance(place.module, EMBEDDINGS) or is_bare_table:
        return Kind.EMBEDDING
    return Kind.OUTER if is_matrix(place.shape) and _is_outer(place) else Kind.HIDDEN


def layout_of(place: Place) -> MatrixLayout:
    """How to read a matrix, if it is to be a hidden one."""
    if _is_by_head(place):
        return MatrixLayout("out in" if place.path[-1] == "o" else "in out")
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
    own_name = place.path[-1]
    if (
        len(shape) < 2 or "bias" in own_name.split("_") or own_name == "A_log"
    ):  # Mamba's decay rates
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
        groups = _groups(place)
        return (
            shape[1] <= MAX_PIXEL_CHANNELS
            if groups == 1
            else min(shape[0] // groups, shape[1]) == 1
        )
    if place.is_bare and not place.in_block and _holds_blocks_or_layers(place):
        return not _matches(_QUERY_KEY_VALUE, place.path[-1:])  # it comes before them all, or after
    if not place.name:
        return shape[0] >= _MIN_VOCABULARY and shape[0] > _MAX_EXPANSION * shape[1]
    # A bare parameter with another name is a learned table or constant.
    return not _matches(_WEIGHT, place.path[-1:])


def _holds_blocks_or_layers(place: Place) -> bool:
    assert place.module is not None
    return any(isinstance(each, (*LAYERS, nn.ModuleList)) for each in place.module.modules())


def _groups(place: Place) -> int:
    """Into how many separate maps its rows fall: a convolution's groups, or DBRX's experts."""
    if isinstance(place.module, CONVOLUTIONS):
        return place.module.groups
    return getattr(place.module, "moe_num_experts", 1) if len(place.shape) == 2 else 1


def _is_by_head(place: Place) -> bool:
    return len(place.shape) == 3 and _matches(_BY_HEAD, place.path[-1:])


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
    if "expert" in place.name or "moe" in place.name or _is_by_head(place):
        return False
    named_as_one = "conv" in place.name or place.path[-1] == "weight"
    return named_as_one or shape[1] <= MAX_PIXEL_CHANNELS or shape[2] <= _LONGEST_KERNEL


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
    if (groups := _groups(place)) > 1 and outputs % groups == 0:
        return (outputs // groups,) * groups
    if "x_proj" in layer and (step_sizes := getattr(place.parent, "dt_proj", None)) is not None:
        states = (outputs - step_sizes.in_features) // 2  # Mamba's Δ, B and C
        return outputs - 2 * states, states, states
    cross_attention = "c_attn" in layer and outputs == 2 * inputs  # GPT-2's has no query
    if (_matches(_TWO_PARTS, layer) or cross_attention) and outputs % 2 == 0:
        return (outputs // 2,) * 2
    if not _matches(_QUERY_KEY_VALUE, layer):
        return (outputs // 2,) * 2 if _is_gated(place, outputs, inputs) else ()
    query = _query_width(place) or (None if _matches(_EQUAL_THIRDS, layer) else inputs)
    if query:
        key, odd = divmod(outputs - query, 2)
        if 0 < key <= query and not odd:
            return query, key, key
    return (outputs // 3,) * 3 if outputs % 3 == 0 else ()


def _is_gated(place: Place, outputs: int, inputs: int) -> bool:
    """A gate multiplies two halves, so the layer that leads back takes half as many numbers."""
    if place.parent is None or not isinstance(place.module, nn.Linear):
        return False
    if "q_proj" in place.layer:  # Qwen3-Next's queries and their gates alternate head by head
        return False
    siblings = [each for each in place.parent.children() if isinstance(each, nn.Linear)]
    back = {each.in_features for each in siblings if each.out_features == inputs}
    taken = {each.in_features for each in siblings}
    return outputs / 2 in back - {inputs} and outputs not in taken


def _query_width(place: Place) -> int | None:
    """The layer that follows attention has as many inputs as there are queries."""
    siblings = (getattr(place.parent, name, None) for name in _ATTENTION_OUTPUTS)
    return next((each.in_features for each in siblings if isinstance(each, nn.Linear)), None)


def _matches(pattern: re.Pattern[str], components: list[str]) -> bool:
    return any(map(pattern.fullmatch, components))
