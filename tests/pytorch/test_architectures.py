"""What `param_groups(model, direction="whitened")` makes of real models, and of bare names."""

from functools import cache

import pytest
import torch
from architectures import build
from support import parameter
from torch import nn
from torch.nn.utils import parametrizations

from stochapprox.optim import BCOS, param_groups

pytestmark = pytest.mark.slow

_LLAMA = ["embed_tokens", "lm_head"]
_QKV, _GATE_UP = ("out in", (32, 16, 16)), ("stack out in", (24, 24))
# Words in the names of all the matrices that keep a coordinate rule, and how the others are read,
# if not as one plain matrix. Written from each model's source.
EXPECTED = {
    "GPT-2": (["wte", "wpe"], {"c_attn": ("in out", (16, 16, 16)), "c_": ("in out", ())}),
    "Llama": (_LLAMA, {}),
    "Qwen2": (["embed_tokens"], {}),
    "Qwen3": (_LLAMA, {}),
    "Qwen2-MoE": (
        [*_LLAMA, "mlp.gate.", "shared_expert_gate"],
        {"gate_up": ("stack out in", (12, 12)), "experts.down": ("stack out in", ())},
    ),
    "Mixtral": ([*_LLAMA, "mlp.gate."], {"gate_up": _GATE_UP, "down": ("stack out in", ())}),
    "Phi-3": (_LLAMA, {"qkv": _QKV, "gate_up": ("out in", (24, 24))}),
    "Llama 4": (
        [*_LLAMA, "router"],
        {"gate_up": ("stack in out", (24, 24)), "experts.down": ("stack in out", ())},
    ),
    "GPT-OSS": ([*_LLAMA, "router", "_bias"], {"experts": ("stack in out", ())}),
    "DBRX": (
        ["wte", "lm_head", "router"],
        {"Wqkv": ("out in", (16, 8, 8)), "experts": ("out in", (16, 16, 16))},
    ),
    "Qwen3-Next": (
        [*_LLAMA, "mlp.gate.", "shared_expert_gate", "conv1d"],
        {"gate_up": ("stack out in", (12, 12)), "experts.down": ("stack out in", ())},
    ),
    "Mamba": (
        ["embeddings", "A_log", "conv1d", "dt_proj"],
        {"in_proj": ("out in", (32, 32)), "x_proj": ("out in", (1, 4, 4))},
    ),
    "XLNet": (["emb", "_bias"], {"rel_attn.o": ("out in", ()), "rel_attn": ("in out", ())}),
    "ModernBERT": (["embeddings"], {"Wqkv": ("out in", (16,) * 3), "Wi": ("out in", (24, 24))}),
    "CLIP": (["embeddings", "_projection"], {}),
    "SigLIP": (["embeddings", "text_model.head", "probe"], {"in_proj": ("out in", (16,) * 3)}),
    "timm ResNeXt": (
        ["^conv1.", "fc."],
        {"layer2.0.conv2": ("out in", (8, 8)), "conv2": ("out in", (4, 4))},
    ),
    "BERT": (["embeddings"], {}),
    "T5": (["shared", "relative_attention_bias"], {}),
    "ViT": (["embeddings", "classifier"], {}),
    "timm ResNet": (["conv1.0.", "fc."], {}),
    "timm ConvNeXt": (["stem", "conv_dw", "head"], {}),
    "timm ViT": (["cls_token", "_embed", "head"], {"qkv": ("out in", (12, 12, 12))}),
}
each_model = pytest.mark.parametrize("name", EXPECTED)
built = cache(build)


def settings_by_name(model, **options):
    groups = param_groups(model, direction="whitened", **options)
    return {name: group for group in groups for name in group["param_names"]}


def whitened(model, **options):
    return [name for name, each in settings_by_name(model, **options).items() if each["direction"]]


def rules(table):
    """From a printed table, the first word of each parameter's rule."""
    rows = [[cell.strip() for cell in line.split("  ") if cell] for line in table.splitlines()]
    return {name: rule.split()[0] for name, _, rule, _ in rows[1:-2]}


def whitened_by_name(model):
    """A table for each, because long ones fold their rows."""
    matrices = (named for named in model.named_parameters() if named[1].ndim > 1)
    tables = (BCOS([named], direction="whitened").summary() for named in matrices)
    return {key for table in tables for key, rule in rules(table).items() if rule == "whitened"}


@each_model
def test_each_parameter_gets_its_rule(name):
    model, _ = built(name)
    outer, readings = EXPECTED[name]
    settings = settings_by_name(model)
    assert settings.keys() == dict(model.named_parameters()).keys()
    for key, param in model.named_parameters():
        group = settings[key]
        if param.ndim < 2 or any(word in f"^{key}" for word in outer):
            assert group["direction"] is None, key
        else:
            reading = next((readings[word] for word in readings if word in key), ("out in", ()))
            assert (group["direction"], group["layout"], group["parts"]) == ("whitened", *reading)
        if param.ndim < 2:
            assert group["weight_decay"] == 0, key


# A name does not show a convolution's groups.
@pytest.mark.parametrize("name", sorted(EXPECTED.keys() - {"timm ResNeXt"}))
def test_names_alone_choose_the_same_matrices(name):
    model, _ = built(name)
    assert whitened_by_name(model) == set(whitened(model))


@each_model
@pytest.mark.parametrize("given", ["groups", "parameters"])
def test_each_model_learns(name, given):
    model, loss = build(name)
    if given == "groups":
        optimizer = BCOS(param_groups(model, direction="whitened"), lr=0.01)
    else:
        optimizer = BCOS(model.parameters(), lr=0.01, direction="whitened")
    losses = []
    with torch.random.fork_rng():
        torch.manual_seed(0)
        for _ in range(8):
            optimizer.zero_grad()
            losses.append(loss(model))
            losses[-1].backward()
            optimizer.step()
    assert losses[-1] < max(losses[0] - 0.2, losses[0] / 2)  # CLIP's starts below 0.2
    assert optimizer.backends_used == ("cpu",)


def test_only_untied_embeddings_get_the_larger_gain():
    llama, gpt2 = (settings_by_name(built(name)[0]) for name in ("Llama", "GPT-2"))
    assert [llama[key]["gain"] for key in ("model.embed_tokens.weight", "lm_head.weight")] == [
        16,
        4,
    ]
    assert gpt2["transformer.wpe.weight"]["gain"] == 4


def test_no_weight_decay_is_honoured():
    model, _ = built("timm ViT")
    assert "pos_embed" in model.no_weight_decay()
    settings = settings_by_name(model)
    assert settings["pos_embed"]["weight_decay"] == 0
    assert "weight_decay" not in settings["head.weight"]


def test_a_backbone_keeps_its_last_layer_hidden():
    backbone = built("Llama")[0].model
    assert "layers.0.mlp.down_proj.weight" in whitened(backbone)


def test_include_and_exclude_take_patterns_and_exclude_wins():
    model, _ = built("Llama")
    chosen = whitened(model, include=["lm_head", "mlp"], exclude=["*_attn", "mlp.up_proj"])
    layers = ["model.layers.0.mlp.gate_proj", "model.layers.0.mlp.down_proj", "lm_head"]
    assert chosen == [f"{layer}.weight" for layer in layers]
    with pytest.raises(ValueError, match="'q_pro', which matches no parameter"):
        whitened(model, exclude="q_pro")
    with pytest.raises(ValueError, match="'norm', which matches only vectors"):
        whitened(model, include="norm")
    with pytest.raises(TypeError, match="exclude takes modules, parameters, and patterns"):
        whitened(model, exclude=3)
    with pytest.raises(ValueError, match="give direction= too"):
        param_groups(model, include="mlp")


def test_pytorch_s_own_layers():
    layers = nn.Sequential(
        nn.Conv1d(8, 8, 9),
        nn.Conv1d(8, 8, 3, groups=8),
        nn.MultiheadAttention(8, 2),
        nn.Linear(8, 2),
    )
    settings = settings_by_name(layers)
    assert whitened(layers) == ["0.weight", "2.out_proj.weight", "2.in_proj_weight"]
    assert settings["0.weight"]["layout"] == "out in"
    assert settings["2.in_proj_weight"]["parts"] == (8, 8, 8)


def test_parametrized_and_transposed_layers():
    layers = nn.Sequential(
        parametrizations.spectral_norm(nn.Embedding(9, 8)),
        parametrizations.weight_norm(nn.Conv1d(8, 8, 9)),
        nn.ConvTranspose2d(8, 6, 2),
        nn.Linear(8, 2),
    )
    table, convolution, _ = (key for key, p in layers[:3].named_parameters() if p.numel() > 8)
    settings = settings_by_name(layers)
    assert settings[table]["gain"] == 16
    assert (settings[convolution]["layout"], settings["2.weight"]["layout"]) == ("out in", "in out")


@pytest.mark.parametrize("name", ["head", "shared", "embedding_net", "mlp_tokens", "ensemble"])
def test_a_module_s_name_does_not_decide_for_the_blocks_inside_it(name):
    model = nn.ModuleDict({name: nn.TransformerEncoderLayer(8, 2, 16), "fc": nn.Linear(8, 2)})
    hidden = {key for key, param in model[name].named_parameters(name) if param.ndim == 2}
    assert set(whitened(model)) == whitened_by_name(model) == hidden


def test_a_wrapper_s_prefix_changes_nothing():
    model = nn.ModuleDict({"hidden": nn.Linear(8, 8), "output": nn.Linear(8, 9)})
    wrapped = nn.ModuleDict({"module": torch.compile(model, backend="eager")})
    assert whitened_by_name(wrapped) == {"module._orig_mod.hidden.weight"}


def test_long_filters_are_not_read_as_experts():
    layers = nn.Sequential(nn.Conv1d(8, 8, 31, groups=8), nn.Conv1d(8, 8, 9))
    table = BCOS(layers.named_parameters(), direction="whitened").summary()
    assert "stack" not in table
    assert whitened_by_name(layers) == {"1.weight"}
    assert "stack" not in BCOS(layers[0].parameters(), direction="whitened").summary()


def test_attention_that_is_narrower_than_the_model_is_cut_in_thirds():
    model = nn.ModuleDict({"to_qkv": nn.Linear(16, 24), "head": nn.Linear(16, 2)})
    assert settings_by_name(model)["to_qkv.weight"]["parts"] == (8, 8, 8)


def test_shapes_alone_recognise_a_vocabulary_a_stack_and_a_depthwise_filter():
    shapes = [(12_000, 8), (32, 8), (4, 16, 8), (8, 1, 3, 3), (8,)]
    table = BCOS(list(map(parameter, shapes)), direction="whitened").summary()
    assert list(rules(table).values()) == ["factored", "whitened", "whitened", "factored", "mode"]
    assert "(stack out in)" in table
