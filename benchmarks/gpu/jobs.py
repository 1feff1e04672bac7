"""What the report's jobs share."""

import time

import torch

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
BACKEND = "triton" if DEVICE.type == "cuda" else "portable"  # for timings. Nothing may fall back
DTYPES = "float32", "bfloat16", "float16"
STATE_DTYPES = "floats", "int8"
MODELS = {
    "toy": {"layers": 1, "width": 8, "vocabulary": 16, "context": 8},
    "124M": {"layers": 12, "width": 768},
    "1.5B": {"layers": 48, "width": 1600},
}


def clock() -> float:
    """Once the device has done all that it was given."""
    torch.get_device_module(DEVICE).synchronize()
    return time.perf_counter()
