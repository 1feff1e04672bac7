"""An experiment's table and figure. Each task's first optimizer is the baseline."""

import math
from itertools import groupby
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from experiments.search import Outcome


def write(outcomes: list[Outcome], title: str, path: Path) -> str:
    """Write `path` as .md and .png, and return the Markdown."""
    by_task = [list(group) for _, group in groupby(outcomes, lambda outcome: outcome.task)]
    _figure(by_task).savefig(path.with_suffix(".png"), dpi=90)
    sections = [
        f"# {title}",
        f"Written by `python -m experiments {path.name}`; see [the method](../papers.md#method).",
        *map(_table, by_task),
        f"![{title}]({path.name}.png)",
    ]
    markdown = "\n\n".join(sections) + "\n"
    path.with_suffix(".md").write_text(markdown, encoding="utf-8")
    return markdown


def _tests(outcome: Outcome) -> np.ndarray:
    return np.array([score.test for score in outcome.repeats])


def _table(outcomes: list[Outcome]) -> str:
    task, baseline = outcomes[0].task, outcomes[0]
    digits = 3 if task.metric == "loss" else 2

    def with_spread(values: np.ndarray, divisor: float, sign: str = "") -> str:
        if not np.isfinite(values).all():
            return "diverged"
        spread = f" ± {values.std(ddof=1) / divisor:.{digits}f}" if len(values) > 1 else ""
        return f"{values.mean():{sign}.{digits}f}{spread}"

    lines = [
        f"## {task.name}\n",
        f"| optimizer | lr | rates tried | seeds | test {task.metric} ± SD "
        f"| minus {baseline.recipe.name} ± SE |",
        "| --- |" + " --: |" * 5,
    ]
    for outcome in outcomes:
        tests = _tests(outcome)
        # Seeds fix the weights and batches, so differences are paired.
        gap = with_spread(tests - _tests(baseline), math.sqrt(len(tests)), "+")
        cells = [
            outcome.recipe.name,
            f"{outcome.lr:g}" + " (not inside the grid)" * outcome.on_edge,
            str(len(outcome.sweep) or 1),
            str(len(tests)),
            with_spread(tests, 1),
            "" if outcome is baseline else gap,
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def _figure(by_task: list[list[Outcome]]) -> Figure:
    figure = Figure(figsize=(10, 3.2 * len(by_task)), layout="constrained")
    rows = figure.subplots(len(by_task), 2, squeeze=False, width_ratios=(3, 2))
    for outcomes, (sweeps, repeats) in zip(by_task, rows, strict=True):
        task = outcomes[0].task
        for index, outcome in enumerate(outcomes):
            colour = f"C{index}"
            scores = [score.validation for score in outcome.sweep.values()]
            sweeps.plot(list(outcome.sweep), scores, ".-", color=colour)
            if outcome.sweep:
                chosen = outcome.sweep[outcome.lr].validation
                sweeps.plot(outcome.lr, chosen, "o", color=colour, fillstyle="none", markersize=9)
            repeats.plot(
                _tests(outcome), [index] * len(outcome.repeats), "o", color=colour, alpha=0.6
            )
        sweeps.set(xlabel="peak learning rate", ylabel=f"validation {task.metric}")
        sweeps.set_title(f"{task.name}: one seed, the chosen rate ringed")
        if task.grid:
            sweeps.set_xscale("log")
            sweeps.xaxis.set_minor_formatter(NullFormatter())
        repeats.set_yticks(range(len(outcomes)), [outcome.recipe.name for outcome in outcomes])
        for index, label in enumerate(repeats.get_yticklabels()):
            label.set_color(f"C{index}")
        repeats.set(xlabel=f"test {task.metric}", ylim=(len(outcomes) - 0.5, -0.5))
        repeats.set_title("fresh seeds at that rate")
        for ax in (sweeps, repeats):
            ax.grid(alpha=0.25)
    return figure
