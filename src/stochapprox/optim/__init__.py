"""BCOS, compressed gradients and quantised weights for PyTorch."""

from stochapprox._extras import require_extra as _require_extra

_require_extra("torch")

from stochapprox.optim._auto import AutoBCOS  # noqa: E402
from stochapprox.optim._bcos import BCOS, release_gradients  # noqa: E402
from stochapprox.optim._distributed.compression import compress_gradients  # noqa: E402
from stochapprox.optim._distributed.compression_state import GradientCompression  # noqa: E402
from stochapprox.optim._drop_in import DropInBCOS  # noqa: E402
from stochapprox.optim._groups import param_groups  # noqa: E402
from stochapprox.optim._monitor import Monitor  # noqa: E402
from stochapprox.optim._quantization import quantize_weights  # noqa: E402

__all__ = [
    "BCOS",
    "AutoBCOS",
    "DropInBCOS",
    "GradientCompression",
    "Monitor",
    "compress_gradients",
    "param_groups",
    "quantize_weights",
    "release_gradients",
]
