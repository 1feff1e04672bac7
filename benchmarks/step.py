"""Time `optimizer.step()` beside its peers, interleaved, and print Markdown tables."""

import argparse
import random
import time

import numpy as np
import torch
from tqdm import tqdm

from benchmarks import cases
from benchmarks.tables import header, row, timed
from stochapprox.optim._rules.orthogonalise import multiplies_bfloat16

IDLE_STEPS = 1000
MIN_ROUNDS = 25
_MIN_MATRIX_ROUNDS = 5  # a step takes seconds
_OTHER_RATIOS = [
    ("BCOS c", "bare pass"),
    ("BCOS c, signal fraction", "BCOS c"),
    ("BCOS whitened", "float32 Muon"),
]


def _leave_idle(optimizer, factory: cases.Factory, table: torch.Tensor) -> None:
    """Put all rows but 1% in the state that 1000 steps of zero gradients leave.

    The slower peers would need many minutes, so the steps are taken on 100 rows and then tiled.
    """
    (sample,) = cases.make_params([(100, table.shape[1])], table.dtype)
    small = factory([sample])
    small.step()
    sample.grad[1:] = 0
    for _ in range(IDLE_STEPS):
        small.step()
    table.grad.view(-1, *sample.shape).copy_(sample.grad)
    for name, value in getattr(small, "state", {}).get(sample, {}).items():
        if isinstance(value, torch.Tensor) and value.shape[:1] == sample.shape[:1]:
            optimizer.state[table][name].view(-1, *value.shape).copy_(value)
        else:
            optimizer.state[table][name] = value


def time_case(
    case: str, params: list, factories: dict, seconds: float, rounds: int | None = None
) -> dict:
    """Seconds per step, by optimizer and round. Each round runs all, in a fresh random order.

    The optimizers share weights and gradients, so that the largest case fits in memory.
    """
    optimizers = {name: factory(params) for name, factory in factories.items()}
    for _ in range(2):
        for optimizer in optimizers.values():
            optimizer.step()
    if case == cases.IDLE_EMBEDDING:
        for name, optimizer in optimizers.items():
            _leave_idle(optimizer, factories[name], *params)

    times = {name: [] for name in optimizers}
    order, shuffler = list(optimizers), random.Random(0)
    deadline = time.perf_counter() + seconds
    with tqdm(desc=case, unit=" rounds", leave=False, disable=None) as progress:
        while len(times[order[0]]) < (rounds or MIN_ROUNDS) or time.perf_counter() < deadline:
            shuffler.shuffle(order)
            for name in order:
                times[name].append(timed(optimizers[name].step)[1])
            progress.update()
    return {name: np.array(values) for name, values in times.items()}


def report(
    shapes_by_case: dict,
    factories: dict,
    seconds: float,
    dtype=torch.float32,
    rounds: int | None = None,
) -> list[dict]:
    """Print the median over rounds of each time divided by the first optimizer's."""
    peer = next(iter(factories))
    timings = [
        time_case(case, cases.make_params(shapes, dtype), factories, seconds, rounds)
        for case, shapes in shapes_by_case.items()
    ]

    def ratios(name: str, against: str) -> list[str]:
        return [f"{np.median(times[name] / times[against]):.2f}" for times in timings]

    header(f"time ÷ {peer}", shapes_by_case)
    row(f"{peer} (ms)", [f"{1e3 * np.median(times[peer]):.1f}" for times in timings])
    for name in list(factories)[1:]:
        row(name, ratios(name, peer))
    for name, against in _OTHER_RATIOS:
        if {name, against} <= factories.keys() - {peer}:
            row(f"{name} ÷ {against}", ratios(name, against))
    return timings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=15, help="least time spent on a case")
    parser.add_argument("--only", nargs="+", choices=cases.OPTIMIZERS, metavar="OPTIMIZER")
    parser.add_argument("--matrices", action="store_true", help="compare with torch.optim.Muon")
    parser.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    cpu = torch.cpu.get_capabilities().get("cpu_name")
    print(f"\n{cpu}, {options.threads} threads, PyTorch {torch.__version__}, {options.dtype}")
    dtype = getattr(torch, options.dtype)
    if options.matrices:
        factories = dict(cases.MATRIX_OPTIMIZERS)
        if not multiplies_bfloat16(torch.device("cpu")):
            del factories["Muon"]  # it would emulate bfloat16, for minutes a step
        report(cases.MATRIX_CASES, factories, options.seconds, dtype, rounds=_MIN_MATRIX_ROUNDS)
    else:
        usual = cases.OPTIMIZERS if dtype == torch.float32 else cases.IN_16_BITS
        names = ["AdamW, fused", *(options.only or usual)]
        factories = {name: cases.OPTIMIZERS[name] for name in names}
        report(cases.CASES, factories, options.seconds, dtype)


if __name__ == "__main__":
    main()
