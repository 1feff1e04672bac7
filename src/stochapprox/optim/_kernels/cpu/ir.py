"""A few lines of language for the CPU kernels: running Python on `Value`s writes LLVM's IR.

So an ordinary `if` or `for` acts while a kernel is compiled, and `when`, `each` and `where` act
when it runs. Vectors are explicit, and each processor cuts them to its own width. Nothing is
reordered or fused unless it says so, so an element gets the same result wherever it lies.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import cgutils

FLOAT, DOUBLE, HALF = ir.FloatType(), ir.DoubleType(), ir.HalfType()
BYTE, SHORT, INT, LONG = map(ir.IntType, (8, 16, 32, 64))

CACHE_LINE, _PREFETCH_DISTANCE = 64, 2048  # bytes

BUILDER: ContextVar[Any] = ContextVar("builder")  # of the kernel that is being compiled


def _operator(of_floats: str, of_integers: str, reflected: bool = False) -> Callable[..., "Value"]:
    def apply(first: "Value", second: "Operand") -> "Value":
        operands = _alike(second, first) if reflected else _alike(first, second)
        return Value(
            getattr(BUILDER.get(), of_floats if first.is_float else of_integers)(*operands)
        )

    return apply


def _comparison(sign: str) -> Callable[..., "Value"]:
    def compare(first: "Value", second: "Operand") -> "Value":
        builder = BUILDER.get()
        test = builder.fcmp_ordered if first.is_float else builder.icmp_signed
        return Value(test(sign, *_alike(first, second)))

    return compare


class Value:
    """A number or a vector. A Python number or a scalar beside a vector stands for every lane."""

    def __init__(self, llvm: Any) -> None:
        self.llvm = llvm
        self.lanes: int | None = getattr(llvm.type, "count", None)
        self.kind = llvm.type.element if self.lanes else llvm.type
        self.is_float = not isinstance(self.kind, ir.IntType)

    __add__ = __radd__ = _operator("fadd", "add")
    __mul__ = __rmul__ = _operator("fmul", "mul")
    __sub__, __rsub__ = _operator("fsub", "sub"), _operator("fsub", "sub", reflected=True)
    __truediv__, __rtruediv__ = _operator("fdiv", ""), _operator("fdiv", "", reflected=True)
    __floordiv__ = _operator("", "udiv")
    __and__, __or__, __xor__ = (_operator("", name) for name in ("and_", "or_", "xor"))
    __lshift__, __rshift__ = _operator("", "shl"), _operator("", "lshr")
    __lt__, __gt__, __ge__, equals = map(_comparison, ("<", ">", ">=", "=="))

    def __neg__(self) -> "Value":
        builder = BUILDER.get()
        return Value(builder.fneg(self.llvm)) if self.is_float else 0 - self

    def __abs__(self) -> "Value":
        return _function("fabs", self) if self.is_float else where(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("this value exists only when the kernel runs: use `when` or `where`")

    def to(self, kind: Any, signed: bool = True) -> "Value":
        """The same number in another type."""
        if kind == self.kind:
            return self
        wider = _bytes(kind) > _bytes(self.kind)
        if self.is_float:
            name = "fpext" if wider else "fptrunc"
        elif isinstance(kind, ir.IntType):
            name = ("sext" if signed else "zext") if wider else "trunc"
        else:
            name = "sitofp"
        return Value(getattr(BUILDER.get(), name)(self.llvm, _type(kind, self.lanes)))

    def view(self, kind: Any) -> "Value":
        """The same bits in another type."""
        return Value(BUILDER.get().bitcast(self.llvm, _type(kind, self.lanes)))

    def reduced(self, combine: Callable[["Value", "Value"], "Value"]) -> "Value":
        """All the lanes, combined half with half."""
        builder = BUILDER.get()
        if self.lanes == 1:
            return Value(builder.extract_element(self.llvm, INT(0)))
        assert self.lanes
        half = self.lanes // 2
        low, high = (shuffled(self, self, range(at, at + half)) for at in (0, half))
        return combine(low, high).reduced(combine)

    def total(self) -> "Value":
        return self.reduced(Value.__add__)


Operand = Value | float


def _type(kind: Any, lanes: int | None) -> Any:
    return ir.VectorType(kind, lanes) if lanes else kind


def _bytes(kind: Any) -> int:
    return (
        int(kind.width) // 8 if isinstance(kind, ir.IntType) else {HALF: 2, FLOAT: 4}.get(kind, 8)
    )


def _suffix(value_type: Any) -> str:
    """How the name of one of LLVM's own functions spells a type."""
    if isinstance(value_type, ir.VectorType):
        return f"v{value_type.count}{_suffix(value_type.element)}"
    return f"{'i' if isinstance(value_type, ir.IntType) else 'f'}{8 * _bytes(value_type)}"


def constant(number: float, kind: Any, lanes: int | None = None) -> Value:
    return Value(ir.Constant(_type(kind, lanes), [kind(number)] * lanes if lanes else number))


def lane_numbers(lanes: int, factor: int = 1) -> Value:
    """0, 1, 2 and so on, times `factor`, in 32 bits."""
    return Value(ir.Constant(_type(INT, lanes), [lane * factor % 2**32 for lane in range(lanes)]))


def _spread(value: Value, lanes: int | None) -> Any:
    if value.lanes == lanes:
        return value.llvm
    builder = BUILDER.get()
    empty = ir.Constant(_type(value.kind, lanes), ir.Undefined)
    first = builder.insert_element(empty, value.llvm, INT(0))
    return builder.shuffle_vector(first, empty, constant(0, INT, lanes).llvm)


def _alike(*operands: Operand) -> list[Any]:
    values = [each for each in operands if isinstance(each, Value)]
    lanes = max(each.lanes or 0 for each in values) or None
    return [
        _spread(each, lanes)
        if isinstance(each, Value)
        else constant(each, values[0].kind, lanes).llvm
        for each in operands
    ]


def call(name: str, result: Any, *arguments: Any) -> Any:
    builder = BUILDER.get()
    signature = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), arguments)


def _function(name: str, *operands: Operand) -> Value:
    arguments = _alike(*operands)
    result = arguments[0].type
    return Value(call(f"llvm.{name}.{_suffix(result)}", result, *arguments))


def sqrt(value: Value) -> Value:
    return _function("sqrt", value)


def floor(value: Value) -> Value:
    return _function("floor", value)


def power(base: Value, exponent: Value) -> Value:
    return _function("pow", base, exponent)


def multiply_add(a: Operand, b: Operand, c: Operand) -> Value:
    """a·b + c, in one instruction if the processor has one."""
    return _function("fmuladd", a, b, c)


def where(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    options = _alike(if_true, if_false)
    if condition.lanes:
        options = [_spread(Value(each), condition.lanes) for each in options]
    return Value(BUILDER.get().select(condition.llvm, *options))


def at_least(value: Value, least: Operand) -> Value:
    """Here and in `at_most`, a `value` that is NaN stays so."""
    return where(value < least, least, value)


def at_most(value: Value, most: Operand) -> Value:
    return where(value > most, most, value)


def clip(value: Value, size: Operand) -> Value:
    return at_most(at_least(value, -size), size)


# Floats of one sign have the order of their bits. These two compare those, which leaves the units
# that multiply free.


def floored(size: Value, least: float) -> Value:
    """`at_least`, of a value that is not negative."""
    return _function("umax", _bits(size), _bits(constant(least, size.kind))).view(size.kind)


def saturated(value: Value, size: float) -> Value:
    """`clip`, but that infinity and NaN become NaN."""
    bits = _function("smin", _bits(value), _bits(constant(size, value.kind)))
    bits = _function("umin", bits, _bits(constant(-size, value.kind)))
    return multiply_add(value, 0, bits.view(value.kind))


def _bits(value: Value) -> Value:
    return value.view(ir.IntType(8 * _bytes(value.kind)))


def shuffled(first: Value, second: Value, places: Sequence[int]) -> Value:
    """Those lanes of the two vectors, laid end to end."""
    picks = ir.Constant(_type(INT, len(places)), list(places))
    return Value(BUILDER.get().shuffle_vector(first.llvm, second.llvm, picks))


class Variable:
    """What a loop carries from one round to the next."""

    def __init__(self, first: Value) -> None:
        self._slot = cgutils.alloca_once(BUILDER.get(), first.llvm.type)
        self.value = first

    @property
    def value(self) -> Value:
        return Value(BUILDER.get().load(self._slot))

    @value.setter
    def value(self, new: Value) -> None:
        BUILDER.get().store(new.llvm, self._slot)


def when(condition: Value) -> AbstractContextManager[Any]:
    block: AbstractContextManager[Any] = BUILDER.get().if_then(condition.llvm)
    return block


def repeat(next_value: Callable[[], Value], stop: Operand) -> Iterator[Value]:
    """A loop that goes on while `next_value()` is below `stop`."""
    builder = BUILDER.get()
    test, body, end = (builder.append_basic_block(name) for name in ("test", "body", "end"))
    builder.branch(test)
    builder.position_at_end(test)
    value = next_value()
    builder.cbranch((value < stop).llvm, body, end)
    builder.position_at_end(body)
    yield value
    builder.branch(test)
    builder.position_at_end(end)


def each(start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
    """A loop over that range."""
    counter = Variable(start if isinstance(start, Value) else constant(start, LONG))
    for index in repeat(lambda: counter.value, stop):
        yield index
        counter.value = index + step


class Span(NamedTuple):
    """Consecutive elements that fill a vector. Lanes that the mask leaves out are read as zeros."""

    start: Value
    lanes: int
    mask: Value | None = None

    def after(self, elements: Value | int) -> "Span":
        return self._replace(start=self.start + elements)


def spans(start: Value | int, length: Value, lanes: int, ragged: bool = True) -> Iterator[Span]:
    """A loop over that many elements. Its body is written twice: the last span has a mask."""
    whole = length & -lanes
    for first in each(start, whole + start, lanes):
        yield Span(first, lanes)
    if ragged:
        with when(whole < length):
            yield Span(whole + start, lanes, lane_numbers(lanes) < (length - whole).to(INT))


def in_two_stages(
    head: Span,
    length: Value,
    first: Callable[[Span], Sequence[Value]],
    second: Callable[..., None],
    ragged: bool,
) -> None:
    """`second(span, *first(span))` for the `spans` from `head`, with `first` running a span ahead.

    A processor overlaps too few rounds of a loop to hide a root and a quotient. Here each round has
    two chains of half the length, which do not wait for each other.
    """
    start, lanes, _ = head
    whole = length & -lanes
    with when(whole > 0):
        carried = [Variable(value) for value in first(head)]
        last = start + (whole - lanes)
        for at in each(start, last, lanes):
            ready = [variable.value for variable in carried]
            for variable, value in zip(carried, first(Span(at + lanes, lanes)), strict=True):
                variable.value = value
            second(Span(at, lanes), *ready)
        second(Span(last, lanes), *(variable.value for variable in carried))
    if ragged:
        with when(whole < length):
            rest = Span(whole + start, lanes, lane_numbers(lanes) < (length - whole).to(INT))
            second(rest, *first(rest))


class Array:
    """Memory at an address. An index reads or writes one number, and a `Span` a vector."""

    def __init__(self, address: Value, kind: Any) -> None:
        self.address = address
        self.kind = kind

    def after(self, elements: Value | int) -> "Array":
        return Array(self.address + elements * _bytes(self.kind), self.kind)

    def pointer(self, index: Value | int, lanes: int | None = None) -> Any:
        builder = BUILDER.get()
        first = builder.inttoptr(self.address.llvm, self.kind.as_pointer())
        place = builder.gep(first, [index.llvm if isinstance(index, Value) else LONG(index)])
        return builder.bitcast(place, _type(self.kind, lanes).as_pointer())

    def __getitem__(self, at: Value | int | Span) -> Value:
        if not isinstance(at, Span):
            return Value(BUILDER.get().load(self.pointer(at)))
        place, size = self.pointer(at.start, at.lanes), _bytes(self.kind)
        if at.mask is None:
            return Value(BUILDER.get().load(place, align=size))
        zeros = constant(0, self.kind, at.lanes).llvm
        name = f"llvm.masked.load.{_suffix(zeros.type)}.p0"
        return Value(call(name, zeros.type, place, INT(size), at.mask.llvm, zeros))

    def __setitem__(self, at: Value | int | Span, value: Value) -> None:
        if not isinstance(at, Span):
            BUILDER.get().store(value.llvm, self.pointer(at))
            return
        place, size = self.pointer(at.start, at.lanes), _bytes(self.kind)
        vector = _spread(value, at.lanes)
        if at.mask is None:
            BUILDER.get().store(vector, place, align=size)
        else:
            name = f"llvm.masked.store.{_suffix(vector.type)}.p0"
            call(name, ir.VoidType(), vector, place, INT(size), at.mask.llvm)

    def prefetch(self, span: Span) -> None:
        """Ask for what a later round of the loop will read. Any address is harmless."""
        size = _bytes(self.kind)
        for line in range(0, span.lanes, max(CACHE_LINE // size, 1)):
            place = self.pointer(span.start + (line + _PREFETCH_DISTANCE // size))
            bytes_ = BUILDER.get().bitcast(place, cgutils.voidptr_t)
            call("llvm.prefetch.p0", ir.VoidType(), bytes_, INT(0), INT(3), INT(1))

    def record(self, fields: type[Any], index: Value | int) -> Any:
        """That row of a table whose columns are the fields of a named tuple."""
        count = len(fields._fields)
        return fields(*(self[index * count + column] for column in range(count)))


def table(rows: Sequence[Sequence[float]], kind: Any) -> Array:
    """Constants, row after row."""
    builder = BUILDER.get()
    numbers = [kind(number) for row in rows for number in row]
    memory = cgutils.global_constant(builder, "table", ir.Constant.literal_array(numbers))
    return Array(Value(builder.ptrtoint(memory, LONG)), kind)
