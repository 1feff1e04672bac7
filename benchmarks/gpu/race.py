"""The time to AdamW's loss, on the largest transformer that fits the seconds that are left.

The text is PyTorch's own Python source, as bytes. AdamW and Muon search for their rates, and
AutoBCOS runs as it comes. Shorter runs, each with a whole schedule, then find when the loss is met.
"""

import argparse
import math
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from benchmarks.gpu.jobs import BACKEND, DEVICE, clock
from benchmarks.gpu.peers import HAS_MUON, Muon, adamw
from benchmarks.tables import header, row
from stochapprox._demo.model import Architecture
from stochapprox._demo.rotary_model import RotaryGPT
from stochapprox._demo.trainer import LinearSchedule, cross_entropy
from stochapprox.optim import AutoBCOS

Build = Callable[[nn.Module], Any]

_SIZES = [(2, 128), (4, 256), (6, 384), (8, 512), (12, 768), (24, 1024)]  # layers and width
_STEPS, _BATCH, _CONTEXT = 300, 32, 512
_TOY = [(1, 8), (1, 16)], 20, 8, 8
_MOST_RATES = 4
_SHARES = 1, 0.7, 0.5, 0.35, 0.25  # of the steps, in the shorter runs
_RUNS = 2 * _MOST_RATES + 2 * sum(_SHARES)  # at most, counted in whole ones
_WARM_UP, _PROBE = 2, 10  # steps

_automatic = partial(AutoBCOS, backend=BACKEND)


def _windows(context: int) -> Tensor:
    """Shuffled. No two overlap, and no run sees one twice."""
    files = sorted(Path(torch.__file__).parent.rglob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    rows = text.unfold(0, context + 1, context + 1)
    return rows[torch.randperm(len(rows), generator=torch.Generator().manual_seed(0))].to(DEVICE)


class Race:
    def __init__(self, architecture: Architecture, batches: tuple[Tensor, ...], steps: int) -> None:
        self.architecture, self.steps = architecture, steps
        self._held_out, self._batches = batches[: 1 + steps // 40], batches[1 + steps // 40 :]
        self._start = RotaryGPT(architecture, seed=0).state_dict()
        self.model = RotaryGPT(architecture, seed=0).to(DEVICE)

    def run(self, build: Build, steps: int) -> tuple[float, float]:
        """The held-out loss, and the seconds that training took."""
        self.model.load_state_dict(self._start)
        optimizer, schedule = build(self.model), LinearSchedule(steps, steps // 10, final=0)
        peaks = [group["lr"] for group in optimizer.param_groups]
        start = clock()
        for step, batch in enumerate(self._batches[:steps]):
            for group, peak in zip(optimizer.param_groups, peaks, strict=True):
                group["lr"] = peak * schedule.factor(step)
            self.model.zero_grad()
            self._loss(batch).backward()
            nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            optimizer.step()
        seconds = clock() - start
        with torch.no_grad():
            loss = torch.stack(list(map(self._loss, self._held_out))).mean().item()
        return loss if math.isfinite(loss) else math.inf, seconds

    def step_seconds(self, build: Build) -> float:
        """Without what a new optimizer's first steps spend on compiling and planning."""
        _, short, long = (self.run(build, x)[1] for x in (_WARM_UP, _WARM_UP, _WARM_UP + _PROBE))
        return (long - short) / _PROBE

    def _loss(self, batch: Tensor) -> Tensor:
        has_bfloat16 = DEVICE.type == "cuda" and torch.cuda.is_bf16_supported(False)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=has_bfloat16):
            return cross_entropy(self.model(batch[:, :-1].long()), batch[:, 1:].long())


def _tuned(loss: Callable[[float], float], guess: float) -> float:
    """Of rates that double, from `guess` and on towards the better end."""
    rates = [guess, 2 * guess]
    while len(rates) < _MOST_RATES and (best := min(rates, key=loss)) in (rates[0], rates[-1]):
        rates = [best / 2, *rates] if best == rates[0] else [*rates, 2 * best]
    return min(rates, key=loss)


def _seconds_to(target: float, run: Callable[[float], tuple[float, float]]) -> str | float:
    """Interpolated between the runs on either side of the target."""
    longer = None
    for share in _SHARES:
        loss, seconds = run(share)
        if loss > target:
            if longer is None:
                return "not in equal steps"
            return float(np.interp(target, [longer[0], loss], [longer[1], seconds]))
        longer = loss, seconds
    return seconds  # an upper bound


def _largest_race(races: Iterator[Race], builders: list[Build], deadline: float) -> Race:
    race = next(races)
    with suppress(torch.OutOfMemoryError):
        for larger in races:
            needed = _RUNS * larger.steps * max(map(larger.step_seconds, builders))
            if needed > deadline - time.monotonic():
                break
            race = larger
    return race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seconds", type=float)
    parser.add_argument("--toy", action="store_true")
    options = parser.parse_args()
    deadline = time.monotonic() + 0.85 * options.seconds  # starting took some of them
    peers = {"AdamW": adamw, **({"Muon": Muon} if HAS_MUON else {})}
    sizes, steps, batch, context = _TOY if options.toy else (_SIZES, _STEPS, _BATCH, _CONTEXT)
    batches = _windows(context).split(batch)
    shapes = (Architecture(layers, width, -(-width // 64), context) for layers, width in sizes)
    races = (Race(shape, batches, steps) for shape in shapes)
    probes = [_automatic, *(partial(peer, lr=1e-4) for peer in peers.values())]
    race = _largest_race(races, probes, deadline)
    size = sum(param.numel() for param in race.model.parameters())
    columns = ["rate", "loss", "seconds", "seconds to AdamW's loss", "times sooner"]
    header(f"{size:,} parameters, {race.steps} steps", columns)

    @cache
    def run(name: str, rate: float, share: float) -> tuple[float, float]:
        build = partial(peers[name], lr=rate) if name in peers else _automatic
        return race.run(build, round(share * race.steps))

    def tuned(name: str, guess: float) -> float:
        return _tuned(lambda rate: run(name, rate, 1)[0], guess)

    adamws_rate = tuned("AdamW", 0.4 / race.architecture.width)
    target, adamws_seconds = run("AdamW", adamws_rate, 1)
    row("AdamW", [f"{adamws_rate:.2g}", f"{target:.3f}", *[f"{adamws_seconds:.1f}"] * 2, "1"])
    for name in ("AutoBCOS", "Muon"):
        if name == "Muon" and not HAS_MUON:
            row(name, ["absent"])
            continue
        rate = tuned(name, 2 * adamws_rate) if name in peers else 1.0
        loss, seconds = run(name, rate, 1)
        needed = _seconds_to(target, partial(run, name, rate))
        last = (
            [needed, ""]
            if isinstance(needed, str)
            else [f"{needed:.1f}", f"{adamws_seconds / needed:.2f}"]
        )
        row(
            name,
            [f"{rate:.2g}" if name in peers else "found", f"{loss:.3f}", f"{seconds:.1f}", *last],
        )


if __name__ == "__main__":
    main()
