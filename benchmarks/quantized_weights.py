"""The small GPT's loss with weights that are rounded after training, or during it."""

import numpy as np

from benchmarks.tables import header, paired, row
from experiments.language import PROSE, splits
from experiments.recipes import ADAMW
from stochapprox._demo import text
from stochapprox._demo.model import GPT
from stochapprox._demo.trainer import Trainer
from stochapprox.optim import quantize_weights

_RATE = 0.016  # AdamW's best
_SEEDS = 3


def _trainer(seed: int) -> Trainer:
    model = GPT(PROSE.architecture, seed)
    return Trainer(model, ADAMW.build(model, _RATE), splits(PROSE.source)[0], PROSE.schedule, seed)


def _trained(seed: int, bits: int | None) -> Trainer:
    trainer = _trainer(seed)
    if bits:
        quantize_weights(trainer.model, bits)
    for _ in range(PROSE.schedule.steps):
        trainer.step()
    return trainer


def _test_loss(trainer: Trainer) -> float:
    return trainer.evaluate(text.even_windows(splits(PROSE.source)[2], 2048, trainer.model.context))


def main() -> None:
    exact = [_trained(seed, None) for seed in range(_SEEDS)]
    base = np.array([_test_loss(trainer) for trainer in exact])
    header(f"minus float32's {base.mean():.3f}", ["rounded after training", "straight-through"])
    for bits in (4, 3):
        after, through = [], []
        for seed, trainer in enumerate(exact):
            rounded = _trainer(seed)
            rounded.model.load_state_dict(trainer.model.state_dict())
            quantize_weights(rounded.model, bits)
            after.append(_test_loss(rounded))
            through.append(_test_loss(_trained(seed, bits)))
        row(f"{bits} bits", [paired(after - base), paired(through - base)])


if __name__ == "__main__":
    main()
