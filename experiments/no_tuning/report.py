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

_FIGURE = "kept-aside.png"


def write(results: Results, timings: Timings, path: Path) -> str:
    """Write `path` as .md, with the figure beside it, and return the Markdown."""
    speed_ups = {task: _speed_ups(own, timings[task.name]) for task, own in results.items()}
    racers = [AUTO.name, *(name for name in RACERS if name not in ("AdamW", AUTO.name))]
    aside = {t.name: x for t, x in speed_ups.items() if t.kept_aside and x.keys() >= set(racers)}
    if aside:
        _figure(aside, racers).savefig(path.with_name(_FIGURE), dpi=100)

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
        "[the method](../measured.md#time-to-a-loss).",
        "## Time to AdamW's loss",
        "How many times sooner than AdamW each reaches AdamW's final loss, in wall time. *Never* "
        "means not in twice the steps, which is what the means count it as. They leave out a task "
        "with a blank.",
        _table(results, racers, sooner, means),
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


def _figure(speed_ups: dict[str, dict[str, float]], racers: list[str]) -> Figure:
    """A group of bars for each task, with ours first."""
    figure = Figure(figsize=(7.5, 3.3), layout="constrained")
    axes = figure.subplots()
    places, width = np.arange(len(speed_ups)), 0.8 / len(racers)
    for index, (name, colour) in enumerate(zip(racers, ("#1f6fb5", "0.6", "0.8"), strict=True)):
        ratios = [each[name] for each in speed_ups.values()]
        label = f"{name}, {'not tuned' if name == AUTO.name else 'tuned for each task'}"
        centres = places + (index - (len(racers) - 1) / 2) * width
        axes.bar(centres, ratios, 0.92 * width, color=colour, label=label)
    axes.axhline(1, color="black", linewidth=0.9, linestyle="--")
    axes.text(1.01, 1, "tuned\nAdamW", va="center", transform=axes.get_yaxis_transform())
    axes.set_xticks(places, list(speed_ups))
    axes.tick_params(bottom=False)
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.set_ylabel("times sooner at AdamW's final loss")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(racers), frameon=False)
    return figure
