"""How a parameter's state is stored. Each format is one object, and `FORMATS` lists them."""

import torch

from stochapprox.optim._formats.eight_bit import EightBit
from stochapprox.optim._formats.floats import Floats, StateFormat

# Those that `state_dtype` can name. Settings, checks, checkpoints and tests read this list.
_SELECTABLE = (EightBit(), Floats(torch.bfloat16), Floats(torch.float32))
FORMATS: dict[str, StateFormat] = {each.name: each for each in _SELECTABLE}


def format_named(state_dtype: object) -> StateFormat | None:
    """From torch.int8, "torch.int8" or "int8". None leaves the format to each parameter's dtype."""
    if state_dtype is None:
        return None
    name = str(state_dtype).removeprefix("torch.")
    if name in FORMATS:
        return FORMATS[name]
    *others, last = ["None", *map(repr, FORMATS)]
    reason = "; small gradients are below float16's range" if name == "float16" else ""
    raise ValueError(
        f"state_dtype must be {', '.join(others)} or {last}, not {state_dtype!r}{reason}"
    )
