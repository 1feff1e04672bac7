"""The comparison with tuned peers: its searches on known functions, and all of it in small."""

import math
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

pytest.importorskip("torch.optim._muon", reason="PyTorch has no Muon")

from benchmarks.float32_muon import Float32Muon
from experiments import tuning
from experiments.no_tuning import data, networks, protocol, tasks, timing
from experiments.no_tuning.__main__ import main
from experiments.no_tuning.contenders import Tuned
from stochapprox._demo import rotary_model
from stochapprox._demo.model import Architecture
from stochapprox._demo.options import ROTARY_MODELS
from stochapprox._demo.trainer import LinearSchedule

pytestmark = pytest.mark.slow

ADAMW = Tuned("AdamW", beta=0.8)
TINY = Architecture(layers=1, width=16, heads=2, context=8)


def test_search_finds_a_separable_minimum_and_spends_exactly_its_budget():
    tried = []

    def loss(contender, lr):
        tried.append((contender, lr))
        rate = math.log2(lr / 0.002) ** 2 if lr < 0.01 else math.nan
        return rate + abs(contender.beta - 0.95) + abs(contender.weight_decay - 0.03)

    best = tuning.coordinate_search(loss, (ADAMW, 0.008), ["beta", "weight_decay"], trials=14)
    assert best == (replace(ADAMW, beta=0.95, weight_decay=0.03), 0.002)
    assert len(set(tried)) == len(tried) == 14


@pytest.mark.parametrize("best", [1.3e-4, 1e-3, 0.011])
def test_check_of_the_rate_finds_the_bottom_of_a_parabola(best):
    losses = tuning.check_rate(lambda lr: math.log(lr / best) ** 2, 1e-3)
    assert tuning.vertex(losses) == pytest.approx(best)


@pytest.mark.parametrize("needed", [40, 200, 333, 700])
def test_steps_to_reach_a_loss(needed):
    found = tuning.steps_to_reach(-math.log(needed), lambda steps: -math.log(steps), 400)
    assert found == pytest.approx(needed)


def test_a_loss_that_is_never_reached_has_no_time():
    assert math.isnan(tuning.steps_to_reach(1.0, lambda steps: 2.0, 400))


@pytest.mark.parametrize(
    "contender", list(map(Tuned, protocol.TRIALS)), ids=lambda each: each.optimizer
)
def test_every_contender_steps_every_parameter_and_takes_every_setting(contender):
    def weights(contender):
        model = rotary_model.RotaryGPT(TINY, seed=0)
        optimizer = contender.build(model, 0.01, steps=3)
        for step in range(3):
            optimizer.zero_grad()
            model(torch.arange(8)[None] + step).square().mean().backward()
            optimizer.step()
        return [param.detach() for param in model.parameters()]

    usual, start = weights(contender), rotary_model.RotaryGPT(TINY, seed=0).parameters()
    assert not any(map(torch.equal, usual, start))
    for name, ladder in tuning.LADDERS.items():
        assert not all(map(torch.equal, usual, weights(replace(contender, **{name: ladder[0]}))))


def test_command_writes_its_tables_and_repeats_no_run(tmp_path, capsys, monkeypatch):
    network = partial(rotary_model.RotaryGPT, TINY, 0)
    tiny = tasks.Task("tiny", 8, 4, network, partial(data.windows, "documentation", 8), 8, 0.01)
    monkeypatch.setitem(tasks.TASKS, "tiny", replace(tiny, kept_aside=True))
    monkeypatch.setattr(protocol, "TRIALS", dict.fromkeys(protocol.TRIALS, 2))
    monkeypatch.setattr(timing, "_MIN_SECONDS", 0)
    command = ["--tasks", "tiny", "--out", str(tmp_path), "--workers", "1"]
    main(command)
    table, ledger = capsys.readouterr().out, (tmp_path / "no-tuning.csv").read_text()
    assert all(name in ledger and f"| {name} |" in table for name in protocol.OPTIMIZERS)
    assert table.count("| tiny | ") == 4
    assert (tmp_path / "kept-aside.png").read_bytes().startswith(b"\x89PNG")

    main(command)
    assert (capsys.readouterr().out, (tmp_path / "no-tuning.csv").read_text()) == (table, ledger)


def test_muon_takes_filters_as_matrices():
    torch.manual_seed(0)
    model = networks.convolutional()
    before = model[3].weight.clone()
    optimizer = Tuned("Muon", weight_decay=0).build(model, 1.0, steps=1)
    model(torch.randn(8, 1, 28, 28)).square().sum().backward()
    optimizer.step()
    singular_values = torch.linalg.svdvals((model[3].weight - before).flatten(1))
    assert singular_values.max() < 2 * singular_values.min()


def test_models_have_their_stated_sizes():
    for name, millions in {"0.13M": 0.13, "1M": 1, "5M": 5}.items():
        with torch.device("meta"):
            model = rotary_model.RotaryGPT(Architecture(*ROTARY_MODELS[f"rotary-{name}"][:3]), 0)
        assert sum(p.numel() for p in model.parameters()) == pytest.approx(millions * 1e6, rel=0.02)
    long = tasks.TASKS["transformer 192, long"]
    size = sum(param.numel() for param in long.network().parameters())
    assert long.steps * long.batch_size * 64 / size == pytest.approx(20, rel=0.01)


def test_attention_is_that_of_hugging_face_s_qwen3():
    """Which has rotary positions and QK-norm too."""
    ours = rotary_model.RotaryGPT(TINY, seed=0)
    (block,) = ours.blocks
    torch.nn.init.zeros_(block.mlp_out.weight)
    sizes = {"hidden_size": 16, "head_dim": 8, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen3Config(
        **sizes, vocab_size=256, num_hidden_layers=1, intermediate_size=4
    )
    theirs = transformers.Qwen3ForCausalLM(config)
    (layer,) = theirs.model.layers
    torch.nn.init.zeros_(layer.mlp.down_proj.weight)
    theirs.model.embed_tokens, theirs.lm_head = ours.tokens, ours.head
    attention = layer.self_attn
    attention.q_proj, attention.k_proj, attention.v_proj = block.query, block.key, block.value
    attention.o_proj = block.attention_out
    tokens = torch.arange(16).view(2, 8) * 11
    torch.testing.assert_close(ours(tokens), theirs(tokens).logits)


def test_linear_schedule():
    factors = [LinearSchedule(110, 10).factor(step) for step in (0, 9, 35, 110)]
    assert factors == pytest.approx([0.1, 1, 0.7525, 0.01])


def test_float32_muon_is_muon():
    results = []
    for kind in (Float32Muon, torch.optim.Muon):
        x = torch.nn.Parameter(torch.zeros(48, 16))
        optimizer = kind([x])
        for step in range(3):
            x.grad = torch.randn(48, 16, generator=torch.Generator().manual_seed(step))
            optimizer.step()
        results.append(x.detach())
    assert (results[0] - results[1]).norm() < 0.05 * results[1].norm()
