"""Products of small float32 matrices, within a kernel."""

from collections.abc import Callable

from llvmlite import ir as llvm
from numba.core.registry import cpu_target

from stochapprox.optim._kernels.cpu import ir
from stochapprox.optim._kernels.cpu.ir import BUILDER, FLOAT, LONG, Array, Span, Value

LANES = 16


def multiplier() -> Callable[..., None]:
    """`_write_product`, with arrays for its addresses. Its code is written only once."""
    caller = BUILDER.get()
    signature = llvm.FunctionType(llvm.VoidType(), [LONG] * _write_product.__code__.co_argcount)
    function = llvm.Function(caller.module, signature, "multiply")
    function.linkage = "internal"
    function.attributes.add("noinline")
    token = BUILDER.set(llvm.IRBuilder(function.append_basic_block()))
    _write_product(*map(Value, function.args))
    BUILDER.get().ret_void()
    BUILDER.reset(token)

    def multiply(*arguments: Array | Value | int) -> None:
        given = (each.address if isinstance(each, Array) else each for each in arguments)
        caller.call(function, [x.llvm if isinstance(x, Value) else LONG(int(x)) for x in given])

    return multiply


def _write_product(
    result_at: Value,
    left_at: Value,
    left_down: Value,
    left_across: Value,
    right_at: Value,
    rows: Value,
    depth: Value,
    columns: Value,
    stride: Value,
    is_symmetric: Value,
) -> None:
    """result ← left·right, a block at a time. Only the left matrix has strides of its own.

    The rows are a multiple of 8, and the columns of `LANES`. Half of a symmetric result is copied.
    """
    result, left, right = (Array(at, FLOAT) for at in (result_at, left_at, right_at))
    # Eight registers of sums keep two multipliers busy.
    block_rows = 8 if "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2] else 4
    for column in ir.each(0, columns, LANES):
        for top in ir.each(ir.where(is_symmetric > 0, column, 0), rows, block_rows):
            sums = [ir.Variable(ir.constant(0, FLOAT, LANES)) for _ in range(block_rows)]
            for k in ir.each(0, depth):
                vector = right[Span(k * stride + column, LANES)]
                for row, total in enumerate(sums):
                    weight = left[(top + row) * left_down + k * left_across]
                    total.value = ir.multiply_add(weight, vector, total.value)
            for row, total in enumerate(sums):
                result[Span((top + row) * stride + column, LANES)] = total.value
            with ir.when((is_symmetric > 0) & (top >= column + LANES)):
                for lane, across in enumerate(_transposed([total.value for total in sums])):
                    result[Span((column + lane) * stride + top, block_rows)] = across


def _transposed(rows: list[Value]) -> list[Value]:
    """The columns of these vectors, of which there is a power of two."""
    count, length = len(rows), LANES
    while half := len(rows) // 2:  # interleave each with the one that is half of them further on
        places = [lane + side for lane in range(length) for side in (0, length)]
        rows = [ir.shuffled(rows[row], rows[half + row], places) for row in range(half)]
        length *= 2
    starts = range(0, length, count)
    return [ir.shuffled(rows[0], rows[0], range(start, start + count)) for start in starts]
