"""The back end in PyTorch's operations, for any device and floating dtype."""

from stochapprox.optim._kernels.portable.coordinates import plan_coordinates
from stochapprox.optim._kernels.portable.eight_bit import decode, encode
from stochapprox.optim._kernels.portable.matrices import PortablePasses as plan_matrices
from stochapprox.optim._kernels.portable.orthogonalise import plan_orthogonalisation

COUNTS_STEPS = FUSED = False
plan_decoding = plan_stacks = None

__all__ = [
    "COUNTS_STEPS",
    "FUSED",
    "decode",
    "encode",
    "plan_coordinates",
    "plan_decoding",
    "plan_matrices",
    "plan_orthogonalisation",
    "plan_stacks",
]
