"""Public architectures, built small from their own configurations, each with a loss to train on."""

import sys
from functools import cache, partial
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import transformers as hf
from support import noise

TOKENS = torch.arange(24).view(2, 12) * 7 % 50
PICTURES, CLASSES = noise((4, 3, 32, 32), 0, torch.float32), torch.arange(4)

_ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
_DECODER = _ENCODER | {"vocab_size": 50, "num_key_value_heads": 2, "pad_token_id": 0}
_NO_SPECIAL_TOKENS = {f"{kind}_token_id": 0 for kind in ("pad", "bos", "eos", "cls", "sep")}
_EXPERTS = {"num_experts_per_tok": 2}
_T5 = {"d_model": 16, "d_kv": 4, "d_ff": 24, "num_layers": 1, "num_heads": 4, "vocab_size": 50}


def _text(kind, config):
    return kind.from_config(config), lambda model: model(TOKENS, labels=TOKENS).loss


def _causal(name, **settings):
    return _text(hf.AutoModelForCausalLM, hf.AutoConfig.for_model(name, **settings))


def _vit():
    config = hf.ViTConfig(**_ENCODER, image_size=32, patch_size=8, num_labels=5)
    return hf.ViTForImageClassification(config), lambda m: m(PICTURES, labels=CLASSES).loss


@cache
def _timm():
    """Its models need nothing from torchvision, which does not load beside every PyTorch build."""
    parts = ["", ".ops", ".ops.misc", ".transforms", ".transforms.functional", ".datasets"]
    absent = [] if find_spec("torchvision") else [f"torchvision{part}" for part in parts]
    sys.modules.update(dict.fromkeys(absent, mock.MagicMock()))
    try:
        return pytest.importorskip("timm")
    finally:
        for name in absent:
            del sys.modules[name]


def _from_timm(name, **settings):
    model = _timm().create_model(name, num_classes=5, **settings)
    return model, lambda model: torch.nn.functional.cross_entropy(model(PICTURES), CLASSES)


def _image_and_text(name):
    vision = _ENCODER | {"image_size": 32, "patch_size": 8}
    text = _ENCODER | {"vocab_size": 50, "bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 1}
    config = hf.AutoConfig.for_model(
        name, text_config=text, vision_config=vision, projection_dim=16
    )
    return hf.AutoModel.from_config(
        config
    ), lambda m: m(TOKENS, PICTURES[:2], return_loss=True).loss


_BUILDERS = {
    "GPT-2": partial(_causal, "gpt2", n_embd=16, n_layer=1, n_head=4, vocab_size=50),
    "Llama": partial(_causal, "llama", **_DECODER),
    "Qwen2": partial(_causal, "qwen2", **_DECODER, tie_word_embeddings=True),
    "Qwen3": partial(_causal, "qwen3", **_DECODER, head_dim=8),
    "Qwen2-MoE": partial(
        _causal,
        "qwen2_moe",
        **_DECODER | _EXPERTS,
        num_experts=4,
        moe_intermediate_size=12,
        shared_expert_intermediate_size=20,
    ),
    "Mixtral": partial(_causal, "mixtral", **_DECODER | _EXPERTS, num_local_experts=4),
    "Phi-3": partial(_causal, "phi3", **_DECODER, head_dim=8),
    "Llama 4": partial(
        _causal,
        "llama4_text",
        **_DECODER,
        head_dim=4,
        num_local_experts=4,
        intermediate_size_mlp=24,
    ),
    "GPT-OSS": partial(_causal, "gpt_oss", **_DECODER | _EXPERTS, head_dim=4, num_local_experts=4),
    "DBRX": partial(
        _causal,
        "dbrx",
        d_model=16,
        n_heads=4,
        n_layers=1,
        vocab_size=50,
        attn_config={"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8},
        ffn_config={"hidden_size": 16, "ffn_hidden_size": 16, "moe_num_experts": 3, "moe_top_k": 2},
    ),
    "Qwen3-Next": partial(
        _causal,
        "qwen3_next",
        **_DECODER | _EXPERTS | {"num_hidden_layers": 2},
        layer_types=["linear_attention", "full_attention"],
        head_dim=8,
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=4,
        linear_value_head_dim=6,
        num_experts=4,
        moe_intermediate_size=12,
        shared_expert_intermediate_size=20,
    ),
    "Mamba": partial(
        _causal, "mamba", hidden_size=16, state_size=4, num_hidden_layers=1, vocab_size=50
    ),
    "XLNet": partial(_causal, "xlnet", d_model=16, n_layer=1, n_head=4, d_inner=24, vocab_size=50),
    "ModernBERT": lambda: _text(
        hf.AutoModelForMaskedLM,
        hf.ModernBertConfig(**_ENCODER, vocab_size=50, **_NO_SPECIAL_TOKENS),
    ),
    "CLIP": partial(_image_and_text, "clip"),
    "SigLIP": partial(_image_and_text, "siglip"),
    "timm ResNeXt": partial(
        _from_timm, "resnext50_32x4d", layers=(1,) * 4, cardinality=2, channels=(64, 128, 64, 64)
    ),
    "BERT": lambda: _text(hf.AutoModelForMaskedLM, hf.BertConfig(**_ENCODER, vocab_size=50)),
    "T5": lambda: _text(hf.AutoModelForSeq2SeqLM, hf.T5Config(**_T5, decoder_start_token_id=0)),
    "ViT": _vit,
    "timm ResNet": partial(_from_timm, "resnet10t", channels=(8, 8, 16, 16)),
    "timm ConvNeXt": partial(_from_timm, "convnext_atto", depths=(1, 1, 1, 1), dims=(8, 8, 16, 16)),
    "timm ViT": partial(
        _from_timm, "vit_tiny_patch16_224", img_size=32, embed_dim=12, depth=1, num_heads=3
    ),
}


def build(name):
    """The model, and a function from it to a loss."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return _BUILDERS[name]()
