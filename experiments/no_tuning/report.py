"""The comparison's tables and figure."""

import math
from collections.abc import Callable
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from matplotlib.figure import Figure

from experiments.no_tuning.contenders import AUTO, FIXED
from experiments.no_tuning.protocol import OPTIMIZERS, RACERS, TRIALS, Result
from experiments.no_tuning.tasks import Task
from experiments.no_tuning.timing import Timings

Results = dict[Task, dict[str, Result]]
Row = list[str]


def write(results: Results, timings: Timings, path: Path) -> str:
    """Write `path` as .md and .png, and return the Markdown."""
    speed_ups = {task: _speed_ups(own, timings[task.name]) for task, own in results.items()}
    _figure(speed_ups).savefig(path.with_suffix(".png"), dpi=90)
    racers = [AUTO.name, *(name for name in RACERS if name not in ("AdamW", AUTO.name))]

    def sooner(task: Task) -> Row:
        return [_times(speed_ups[task].get(name)) for name in racers]

    def means(tasks: list[Task]) -> Row:
        """Of the tasks that all ran. One that never gets there counts as at twice the steps."""
        shared = [task for task in tasks if speed_ups[task].keys() >= set(racers)]
        bounded = [_speed_ups(results[task], timings[task.name], 2 * task.steps) for task in shared]
        return [f"{geometric_mean(x[name] for x in bounded):.2f}" for name in racers if bounded]

    def losses(task: Task) -> Row:
        ours = results[task][AUTO.name]
        others = (results[task].get(name) for name in OPTIMIZERS if name != AUTO.name)
        return [f"{ours.loss:.4g}", *(_gap(task, ours, each) if each else "" for each in others)]

    def step_times(task: Task) -> Row:
        own = timings[task.name]
        return [f"{1e3 * own[name]:.3g}" if name in own else "" for name in RACERS]

    def settings(task: Task) -> Row:
        return [_settings(results[task].get(name)) for name in (*TRIALS, FIXED.name)]

    sections = [
        "# No tuning",
        "Written by `python -m experiments.no_tuning`; see "
        "[the method](../experiments.md#no-tuning).",
        "## Time to AdamW's loss",
        "How many times sooner than AdamW each reaches AdamW's final loss, in wall time. *Never* "
        "means not in twice the steps, which is what the means count it as. They leave out a task "
        "with a blank.",
        _table(results, racers, sooner, means),
        f"![The same table, as a plot]({path.name}.png)",
        "## Loss after equal steps",
        "AutoBCOS's test loss, and by how much each other one is higher, with the standard error "
        "over paired seeds. A negative entry is a loss for AutoBCOS. Cross-entropies are in nats, "
        "and differences of squared errors in percent.",
        _table(results, [AUTO.name, *(x for x in OPTIMIZERS if x != AUTO.name)], losses),
        "## Milliseconds for a whole step",
        _table(results, list(RACERS), step_times),
        "## Tuned settings",
        "The rate, and for the peers β, β₂, the weight decay and the embeddings' multiple.",
        _table(results, [*TRIALS, FIXED.name], settings),
    ]
    markdown = "\n\n".join(sections) + "\n"
    path.with_suffix(".md").write_text(markdown, encoding="utf-8")
    return markdown


def _speed_ups(
    results: dict[str, Result], seconds: dict[str, float], if_never: float = math.nan
) -> dict[str, float]:
    times = {
        name: np.nan_to_num(result.steps_to_target, nan=if_never) * seconds[name]
        for name, result in results.items()
        if result.steps_to_target is not None
    }
    return {name: times["AdamW"] / each for name, each in times.items()}


def _table(
    results: Results,
    columns: list[str],
    cells: Callable[[Task], Row],
    means: Callable[[list[Task]], Row] = lambda _: [],
) -> str:
    rows = [["task", *columns], ["---"] + ["--:"] * len(columns)]
    for kept_aside, title in ((False, "*used in the design*"), (True, "*kept aside*")):
        if tasks := [task for task in results if task.kept_aside == kept_aside]:
            rows.append([title] + [""] * len(columns))
            rows += [[task.name, *cells(task)] for task in tasks]
            if last := means(tasks):
                rows.append(["**geometric mean**", *(f"**{each}**" for each in last)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _times(ratio: float | None) -> str:
    if ratio is None:
        return ""
    return f"{ratio:.2f}" if math.isfinite(ratio) else "never"


def _gap(task: Task, ours: Result, theirs: Result) -> str:
    gaps = np.subtract(theirs.tests, ours.tests)
    if not np.isfinite(gaps).all():
        return "diverged"
    gaps, digits, unit = (100 * gaps / ours.loss, 1, "%") if task.is_regression else (gaps, 3, "")
    error = f" ± {gaps.std(ddof=1) / math.sqrt(len(gaps)):.{digits}f}" if len(gaps) > 1 else ""
    return f"{gaps.mean():+.{digits}f}{error}{unit}"


def _settings(result: Result | None) -> str:
    if result is None:
        return ""
    return ", ".join([f"{result.lr:g}", *result.contender.name.split()[1:]])


def _figure(speed_ups: dict[Task, dict[str, float]]) -> Figure:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes = figure.subplots()
    rows = range(len(speed_ups))
    markers = {AUTO.name: "o", "Muon": "x", "NorMuon": "+"}
    for name, marker in markers.items():
        ratios = [each.get(name, math.nan) for each in speed_ups.values()]
        axes.plot(ratios, rows, marker, label=name)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(rows, [task.name + " *" * task.kept_aside for task in speed_ups])
    axes.set(xlabel="times sooner than tuned AdamW (* kept aside)", ylim=(len(rows) - 0.5, -0.5))
    axes.set_xlim(left=0)
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure
