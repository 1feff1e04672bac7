"""What is run. Peers are tuned on seed 0's validation loss, and all are tested on fresh seeds."""

from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from experiments import tuning
from experiments.ledger import Ledger, at_once, rank
from experiments.no_tuning.contenders import AUTO, FIXED, UNTUNED, Tuned
from experiments.no_tuning.tasks import Task

_TUNING_SEED = 0
_FRESH_SEEDS = (1, 2, 3)
TRIALS = {"AdamW": 12, "Muon": 8, "NorMuon": 8}
OPTIMIZERS = (*TRIALS, FIXED.name, *UNTUNED)
RACERS = (*TRIALS, AUTO.name)  # whose time to AdamW's loss is measured
# A search would take a day on the long task, so it has only AutoBCOS, and AdamW at these settings.
_LONG_ADAMW = Tuned("AdamW", embedding=4), 0.003
_LONG_SHARES = 1 / 16, 1 / 4, 1, 2


@dataclass(frozen=True)
class Result:
    """Of one optimizer on one task."""

    contender: Any
    lr: float
    tests: list[float]  # by seed
    steps_to_target: float | None = None  # to AdamW's mean, or NaN if it does not get there

    @property
    def loss(self) -> float:
        return fmean(self.tests)


class Protocol:
    def __init__(self, ledger: Ledger, task: Task) -> None:
        self.ledger = ledger
        self.task = task
        self.seeds = _FRESH_SEEDS[:1] if task.is_long else _FRESH_SEEDS

    def results(self, names: list[str]) -> dict[str, Result]:
        """By optimizer. AdamW is always among them, as it sets the target."""
        adamw = replace(self._result("AdamW"), steps_to_target=self.task.steps)
        others = [name for name in names if name != "AdamW"]
        others = [name for name in others if name == AUTO.name or not self.task.is_long]
        results = at_once(lambda name: self._raced(name, adamw.loss), others)
        return {"AdamW": adamw} | dict(zip(others, results, strict=True))

    def _result(self, name: str) -> Result:
        trial = self._settings(name)
        return Result(*trial, self._tests(self.task, *trial))

    def _raced(self, name: str, target: float) -> Result:
        result = self._result(name)
        if name not in RACERS:
            return result

        def loss(steps: int) -> float:
            shorter = replace(self.task, steps=steps)
            return rank(fmean(self._tests(shorter, result.contender, result.lr)))

        shares = _LONG_SHARES if self.task.is_long else tuning.SHARES
        steps = tuning.steps_to_reach(target, loss, self.task.steps, shares)
        return replace(result, steps_to_target=steps)

    def _settings(self, name: str) -> tuning.Trial:
        if name in UNTUNED:
            return UNTUNED[name], 1.0
        task = self.task
        if task.is_long:
            return _LONG_ADAMW

        def loss(contender: Any, lr: float) -> float:
            return self.ledger.score(task, contender, lr, _TUNING_SEED).validation

        guess = tuning.rounded(task.adamw_rate)
        if name == FIXED.name:
            return FIXED, tuning.vertex(tuning.check_rate(lambda lr: loss(FIXED, lr), guess / 2))
        names = ["beta", "beta2", *["embedding"] * task.trains_embeddings, "weight_decay"]
        if name == "AdamW":
            return tuning.coordinate_search(loss, (Tuned(name), guess), names, TRIALS[name])
        # The Muons start from what AdamW's search found, at twice its rate.
        adamw, lr = self._settings("AdamW")
        start = replace(adamw, optimizer=name), 2 * lr
        return tuning.coordinate_search(loss, start, names, TRIALS[name])

    def _tests(self, task: Task, contender: Any, lr: float) -> list[float]:
        scores = self.ledger.scores(task, contender, [(lr, seed) for seed in self.seeds])
        return [score.test for score in scores]
