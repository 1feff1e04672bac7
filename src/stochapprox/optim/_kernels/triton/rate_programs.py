# mypy: disable-error-code="untyped-decorator"
"""The Triton programs of `_rules/automatic_rate.py`, in the order in which a step runs them.

The device counts the steps and decides which of them look at the gradient, so the host does the
same in every step, as a CUDA graph needs. A tile is a stretch of one parameter's sample.
"""

import triton
import triton.language as tl

from stochapprox.optim._kernels import spec
from stochapprox.optim._kernels.triton.common import pointer
from stochapprox.optim._kernels.triton.rounding import widened

TILE = tl.constexpr(1024)
# The numbers of the step in progress. UNSEEN is 0 if it does not look.
RATE, DECAY, UNSEEN, SHRINK, NOW_LENGTH = map(tl.constexpr, range(5))
# What is noted of a tile between its look and the step's end: x and g, and then single numbers.
WEIGHTS, GRADIENTS = tl.constexpr(0), TILE
NORM, SIGNED_RATE, GAIN, STANDS_FOR, SUM, VARIANCE, LENGTH, _, NOTE_LENGTH = (
    tl.constexpr(2 * TILE.value + place) for place in range(9)
)
# A tile's row in a table: its note's address, its count of coordinates, and the sample's size.
NOTE, COUNT, SIZE = map(tl.constexpr, range(3))
# Then for `look`, the parameter's size and addresses, and for the others, the sample's address.
POPULATION, PARAM, GRAD, ROW_LENGTH = map(tl.constexpr, range(3, 7))
SAMPLE = POPULATION

_SHORT_RUN = tl.constexpr(float(spec.SHORT_RUN))
_LOOKS_PER_GAP, _LONGEST_GAP = tl.constexpr(spec.LOOKS_PER_GAP), tl.constexpr(spec.LONGEST_GAP)
_LEAST_LENGTH = tl.constexpr(spec.LEAST_LENGTH)
_INFINITY = tl.constexpr(float("inf"))
_ESTIMATE = "steps", "looked_at", "usual", "distance"


@triton.jit(do_not_specialize=_ESTIMATE)
def begin_step(
    now: tl.tensor,
    steps: tl.tensor,
    looked_at: tl.tensor,
    usual: tl.tensor,
    distance: tl.tensor,
    width: float,
) -> None:
    t, last, u, d = tl.load(steps), tl.load(looked_at), tl.load(usual), tl.load(distance)
    rate = d * tl.exp(tl.log(1 + t.to(tl.float32) / _SHORT_RUN) / -3)
    unseen = t + 1 - last
    looks = unseen >= tl.minimum(1 + last // _LOOKS_PER_GAP, _LONGEST_GAP)
    tl.store(now + RATE, rate)
    tl.store(now + DECAY, rate * (width * u / (d + u)))
    tl.store(now + UNSEEN, tl.where(looks, unseen, 0).to(tl.float32))


@triton.jit
def _tile(table: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's row, its note, its lanes, and which of those hold a coordinate."""
    row = table + tl.program_id(0) * ROW_LENGTH
    lanes = tl.arange(0, TILE)
    return row, pointer(row + NOTE, tl.float32), lanes, lanes < tl.load(row + COUNT)


@triton.jit(do_not_specialize=["lr"])
def look(
    table: tl.tensor,
    now: tl.tensor,
    offsets: tl.tensor,
    lr: tl.tensor,
    sign: float,
    gain: float,
    X_TYPE: tl.constexpr,
    G_TYPE: tl.constexpr,
) -> None:
    """Before the parameters move. For each tile, `offsets` has its places in x, and then in g."""
    if tl.load(now + UNSEEN) == 0:
        return
    row, note, lanes, inside = _tile(table)
    own = offsets + tl.program_id(0).to(tl.int64) * (2 * TILE) + lanes
    x = tl.load(pointer(row + PARAM, X_TYPE) + tl.load(own), inside, other=0)
    g = tl.load(pointer(row + GRAD, G_TYPE) + tl.load(own + TILE), inside, other=0)
    stands_for = tl.load(row + POPULATION).to(tl.float32) / tl.load(row + SIZE).to(tl.float32)
    weighted = widened(g) * stands_for
    tl.store(note + WEIGHTS + lanes, widened(x))
    tl.store(note + GRADIENTS + lanes, weighted)
    tl.store(note + NORM, tl.sum(tl.abs(weighted)) * gain)
    tl.store(note + SIGNED_RATE, sign * tl.load(lr))
    tl.store(note + GAIN, gain)
    tl.store(note + STANDS_FOR, stands_for)


@triton.jit
def _total(table: tl.tensor, tiles: tl.tensor, PLACE: tl.constexpr) -> tl.tensor:
    """Of one number in every tile's note, in a fixed order, so that replicas agree."""
    totals = tl.zeros((TILE,), tl.float32)
    first = tiles * 0
    while first < tiles:
        rows = first + tl.arange(0, TILE)
        notes = tl.load(table + rows * ROW_LENGTH + NOTE, rows < tiles, other=0)
        totals += tl.load(notes.to(tl.pointer_type(tl.float32)) + PLACE, rows < tiles, other=0.0)
        first += TILE
    return tl.sum(totals)


@triton.jit
def _finite_or_zero(value: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(value) < _INFINITY, value, 0.0)


@triton.jit(do_not_specialize=["tiles", "distance"])
def add_look(table: tl.tensor, now: tl.tensor, tiles: tl.tensor, distance: tl.tensor) -> None:
    unseen = tl.load(now + UNSEEN)
    if unseen == 0:
        return
    row, note, lanes, inside = _tile(table)
    size = tl.load(row + SIZE)
    starts = pointer(row + SAMPLE, tl.float32) + lanes
    s = tl.load(starts + size, inside, other=0.0)
    r = tl.load(starts + 2 * size, inside, other=0.0)
    x = tl.load(note + WEIGHTS + lanes)
    start = tl.where(s == 0, x, tl.load(starts, inside, other=0.0))
    g = _finite_or_zero(tl.load(note + GRADIENTS + lanes) / _total(table, tiles, NORM))
    g *= tl.load(note + SIGNED_RATE) * (unseen / tl.load(distance))
    r += _finite_or_zero(g * (start - x))
    s += g * tl.load(note + GAIN)
    tl.store(starts, start, inside)
    tl.store(starts + size, s, inside)
    tl.store(starts + 2 * size, r, inside)
    tl.store(note + SUM, tl.sum(r))
    # A GPU's division is not exact, and a whole parameter must not have a variance below zero.
    tl.store(note + VARIANCE, tl.sum(r * r) * tl.maximum(1 - 1 / tl.load(note + STANDS_FOR), 0.0))
    tl.store(note + LENGTH, tl.sum(tl.abs(s)))


@triton.jit(do_not_specialize=["tiles", *_ESTIMATE])
def end_step(
    table: tl.tensor,
    now: tl.tensor,
    tiles: tl.tensor,
    steps: tl.tensor,
    looked_at: tl.tensor,
    usual: tl.tensor,
    distance: tl.tensor,
) -> None:
    """One program."""
    t, d = tl.load(steps) + 1, tl.load(distance)
    tl.debug_barrier()  # every thread has read them before one of them writes
    tl.store(steps, t)
    if tl.load(now + UNSEEN) != 0:
        error = tl.sqrt(_total(table, tiles, VARIANCE))
        bound = (_total(table, tiles, SUM) - error) / (_total(table, tiles, LENGTH) + _LEAST_LENGTH)
        halfway = tl.sqrt(tl.maximum(bound * tl.load(usual), 0.0))
        grown = tl.maximum(tl.maximum(halfway, bound), d)
        tl.store(looked_at, t)
        tl.store(distance, grown)
        tl.store(now + SHRINK, tl.where(grown > d, (d / grown) * (d / grown), 1.0))


@triton.jit
def rescale_samples(table: tl.tensor, now: tl.tensor) -> None:
    if tl.load(now + UNSEEN) == 0:
        return
    row, _, lanes, inside = _tile(table)
    size, shrink = tl.load(row + SIZE), tl.load(now + SHRINK)
    s = pointer(row + SAMPLE, tl.float32) + size + lanes
    tl.store(s, shrink * tl.load(s, inside, other=0.0), inside)
    tl.store(s + size, shrink * tl.load(s + size, inside, other=0.0), inside)
