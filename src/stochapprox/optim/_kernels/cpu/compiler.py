"""From a kernel in `ir`'s language to a C function, which is kept in Numba's cache."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

from llvmlite import binding as llvm
from llvmlite import ir as llvm_ir
from numba import types
from numba.core import cgutils
from numba.core.ccallback import CFunc
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from stochapprox import _modes
from stochapprox._jit import cache_of
from stochapprox.optim._kernels.cpu import ir

_FLUSHING = 0x8040  # the bits "flush to zero" and "denormals are zero" of x86's MXCSR


def c_function(write: Callable[[ir.Value], None], variant: str) -> Any:
    """The Numba `cfunc` `void (int64 address)`, whose body `write(address)` emits.

    Between them, `variant` and the source must decide that body.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        token = ir.BUILDER.set(builder)
        try:
            with _subnormals_as_zero(builder):
                write(ir.Value(arguments[0]))
        finally:
            ir.BUILDER.reset(token)
        return context.get_dummy_value()

    body = intrinsic(lambda typing_context, address: (types.none(types.int64), generate))
    # Numba names cache files and symbols after the function, and would hash a closure by identity.
    entry = FunctionType(_entry.__code__, {"_body": body, "__name__": __name__})
    entry.__qualname__ = f"kernel_{hashlib.sha256(_source() + variant.encode()).hexdigest()[:24]}"
    function = CFunc(entry, ((types.int64,), types.void), locals={}, options={})
    function._cache = cache_of(entry)  # type: ignore[attr-defined]
    function.compile()
    return function


_body: Any = None  # each copy of `_entry` has its own


def _entry(address: int) -> None:
    _body(address)


@cache
def _source() -> bytes:
    """A checksum of the kernels, and of the constants and modes that are compiled into them."""
    kernels = Path(__file__).parents[1]
    files = [Path(_modes.__file__), *sorted(kernels.glob("**/*.py"))]
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).digest()


def is_x86(builder: Any) -> bool:
    return bool(builder.module.triple.startswith("x86"))


@contextmanager
def _subnormals_as_zero(builder: Any) -> Iterator[None]:
    """The momentum of an idle row decays into them, and many x86 processors then slow tenfold."""

    def control_register(action: str, slot: Any) -> None:
        if is_x86(builder):
            place = builder.bitcast(slot, cgutils.voidptr_t)
            ir.call(f"llvm.x86.sse.{action}mxcsr", llvm_ir.VoidType(), place)

    before = cgutils.alloca_once_value(builder, ir.INT(0))
    before.align = (
        ir.CACHE_LINE
    )  # which aligns the stack, so that no spilled vector spans two lines
    control_register("st", before)
    flushing = builder.or_(builder.load(before), ir.INT(_FLUSHING))
    control_register("ld", cgutils.alloca_once_value(builder, flushing))
    yield
    control_register("ld", before)


@cache
def converts_float16() -> bool:
    """Whether Numba's target has instructions for it. If not, LLVM calls an absent library."""
    triple, name, features = cpu_target.target_context.codegen().magic_tuple()
    machine = llvm.Target.from_triple(triple).create_target_machine(name, features)
    module = llvm.parse_assembly(
        "define float @widen(half %stored) { %wide = fpext half %stored to float ret float %wide }"
    )
    assembly = machine.emit_assembly(module)
    return "extendhfsf2" not in assembly and "h2f_ieee" not in assembly
