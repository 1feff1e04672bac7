"""The fused CPU back end. Its kernels are written in `ir`'s vectors, and compiled on first use."""

from stochapprox.optim._kernels.cpu.coordinates import CoordinateStep as plan_coordinates
from stochapprox.optim._kernels.cpu.eight_bit import decode, encode
from stochapprox.optim._kernels.cpu.matrices import CPUPasses as plan_matrices
from stochapprox.optim._kernels.cpu.orthogonalise import Orthogonaliser as plan_orthogonalisation

COUNTS_STEPS = False
FUSED = True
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
