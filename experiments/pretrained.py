"""Fine-tuning of a pretrained GPT-2 from the Hugging Face hub: in full, or by LoRA."""

from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from experiments import language
from experiments.ledger import Score
from stochapprox._demo import text
from stochapprox._demo.trainer import LinearSchedule, Trainer
from stochapprox.optim._rules.orthogonalise import multiplies_bfloat16

_BYTES = 400_000  # of each split: more than a run reads


@cache
def splits(model: str, source: str) -> list[Tensor]:
    """Training, validation and test tokens."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = (bytes(each[:_BYTES].tolist()).decode() for each in language.splits(source))
    return [torch.tensor(tokenizer.encode(each, verbose=False)) for each in texts]


class LoRA(nn.Module):
    """E. Hu and others (2021), arXiv:2106.09685, with the usual α = 2 × rank and B = 0."""

    def __init__(self, frozen: nn.Module, inputs: int, outputs: int, rank: int) -> None:
        super().__init__()
        self.frozen = frozen
        self.a, self.b = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)
        nn.init.zeros_(self.b.weight)

    def forward(self, x: Tensor) -> Tensor:
        return self.frozen(x) + 2 * self.b(self.a(x))


class Pretrained(nn.Module):
    """With the attributes that `Trainer` reads."""

    def __init__(self, name: str, context: int, lora_rank: int | None) -> None:
        from transformers import AutoModelForCausalLM
        from transformers.utils import logging

        logging.disable_progress_bar()
        super().__init__()
        model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)  # dropout is off
        self.body, self.head, self.context = model.transformer, model.lm_head, context
        if lora_rank:
            self.requires_grad_(False)
            for block in self.body.h:
                for part in (block.attn, block.mlp):
                    for layer in ("c_attn", "c_fc", "c_proj"):
                        if frozen := getattr(part, layer, None):
                            setattr(part, layer, LoRA(frozen, frozen.nx, frozen.nf, lora_rank))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.body(tokens, use_cache=False).last_hidden_state)


@dataclass(frozen=True)
class FineTuningTask:
    name: str = field(repr=False)
    source: str
    lora_rank: int | None = None
    model: str = "distilbert/distilgpt2"
    steps: int = 60
    batch_size: int = 4
    context: int = 64
    evaluation_windows: int = 48

    metric = "loss"

    def run(self, recipe: Any, lr: float, seed: int, checkpoint: Path) -> Score:
        training, *held_out = splits(self.model, self.source)
        torch.manual_seed(seed)  # each run has a worker process to itself
        model = Pretrained(self.model, self.context, self.lora_rank)
        trainer = Trainer(
            model,
            recipe.build(model, lr),
            training,
            LinearSchedule(self.steps, warm_up=self.steps // 10),
            seed,
            self.batch_size,
            autocast=multiplies_bfloat16(torch.device("cpu")),
        )
        for _ in range(self.steps):
            trainer.step()
        windows = (
            text.even_windows(each, self.evaluation_windows, self.context) for each in held_out
        )
        return Score(*map(trainer.evaluate, windows))
