"""The networks. Unless one says otherwise, it starts from PyTorch's default weights."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from experiments.pretrained import LoRA
from stochapprox._demo.model import Architecture
from stochapprox._demo.rotary_model import RotaryGPT

_BOOKS = 66


def transformer(width: int) -> nn.Module:
    """Its weights start with a standard deviation of 0.02, as GPT-2's do."""
    return RotaryGPT(Architecture(layers=2, width=width, heads=width // 32), torch.initial_seed())


def perceptron(*widths: int, activation: type[nn.Module] = nn.ReLU) -> nn.Sequential:
    layers = [part for pair in pairwise(widths) for part in (nn.Linear(*pair), activation())]
    return nn.Sequential(*layers[:-1])


def convolutional() -> nn.Module:
    layers = [
        part
        for inputs, outputs, stride in [(1, 16, 2), (16, 32, 2), (32, 32, 1), (32, 64, 2)]
        for part in (
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
        )
    ]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


class Recurrent(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.tokens = nn.Embedding(128, width // 4)
        self.lstm = nn.LSTM(width // 4, width, batch_first=True)
        self.head = nn.Linear(width, 128)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.head(self.lstm(self.tokens(tokens))[0])


class NeuralField(nn.Module):
    """A perceptron on fixed Fourier features: M. Tancik and others (2020), arXiv:2006.10739."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.register_buffer("frequencies", 2 * math.pi * 4 * torch.randn(2, width // 2))
        self.layers = perceptron(width, width, width, width, 3)

    def forward(self, positions: Tensor) -> Tensor:
        phases = positions @ self.frequencies
        return self.layers(torch.cat([phases.sin(), phases.cos()], dim=1))


class Recommender(nn.Module):
    """Neural collaborative filtering: X. He and others (2017), arXiv:1708.05031."""

    def __init__(self, users: int, films: int, width: int) -> None:
        super().__init__()
        self.users, self.films = nn.Embedding(users, width), nn.Embedding(films, width)
        for table in self.parameters():
            nn.init.normal_(table, std=0.05)
        self.layers = perceptron(3 * width, 64, 32, 1)

    def forward(self, users: Tensor, films: Tensor) -> Tensor:
        user, film = self.users(users), self.films(films)
        return 3.5 + self.layers(torch.cat([user, film, user * film], dim=1))


class Pretrained(nn.Module):
    """A BERT from the Hugging Face hub, without dropout, and a new head on its mean output."""

    def __init__(self, name: str, lora_rank: int | None = None) -> None:
        from transformers import BertModel
        from transformers.utils import logging

        logging.disable_progress_bar()
        logging.set_verbosity_error()  # it would list the pretraining heads that go unused
        super().__init__()
        self.body = BertModel.from_pretrained(name, add_pooling_layer=False)
        if lora_rank:
            self.body.requires_grad_(False)
            for path, layer in list(self.body.named_modules()):
                if isinstance(layer, nn.Linear):
                    adapted = LoRA(layer, layer.in_features, layer.out_features, lora_rank)
                    self.body.set_submodule(path, adapted)
        self.head = nn.Linear(self.body.config.hidden_size, _BOOKS)

    def forward(self, tokens: Tensor) -> Tensor:
        is_text = tokens != self.body.config.pad_token_id
        states = self.body(tokens, attention_mask=is_text).last_hidden_state
        return self.head((states * is_text[..., None]).sum(dim=1) / is_text.sum(1, keepdim=True))
