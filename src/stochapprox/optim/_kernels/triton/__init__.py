"""The fused GPU back end: a few launches over a table of addresses. The host reads nothing back."""

from stochapprox.optim._kernels.portable.eight_bit import decode, encode
from stochapprox.optim._kernels.portable.orthogonalise import plan_orthogonalisation
from stochapprox.optim._kernels.triton.coordinates import CoordinateLaunches as plan_coordinates
from stochapprox.optim._kernels.triton.eight_bit import DecodedMomenta as plan_decoding
from stochapprox.optim._kernels.triton.matrices import TritonPasses as plan_matrices
from stochapprox.optim._kernels.triton.orthogonalise import plan_stacks

COUNTS_STEPS = FUSED = True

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
