"""Tiny models of each family that the decoder knows, and what its tests do with them."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

VOCABULARY, LAYERS, WINDOW = 320, 2, 12
ALTERNATING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
MIXTURE = {"num_experts_per_tok": 3}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW, "head_dim": 128},
    "qwen2": ALTERNATING | {"use_sliding_window": True},
    "qwen3": ALTERNATING | {"use_sliding_window": True, "head_dim": 128},
    "phi3": {"sliding_window": WINDOW, "head_dim": 96, "partial_rotary_factor": 0.75},
    "gemma3_text": ALTERNATING | {"head_dim": 256, "final_logit_softcapping": 5.0},
    "qwen3_moe": MIXTURE | {"num_experts": 12, "moe_intermediate_size": 64, "mlp_only_layers": [0]},
    "mixtral": MIXTURE | {"num_local_experts": 4, "sliding_window": WINDOW},
    "gpt_oss": MIXTURE | ALTERNATING | {"num_local_experts": 6},
}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.hopper)]


def tiny_config(family="llama", **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "initializer_range": 0.1,  # Large enough for attention to prefer some tokens.
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    return transformers.AutoConfig.for_model(family, **settings | FAMILIES[family] | changes)


def tiny_model(family="llama", device="cpu", dtype=None, **changes):
    """In float32 on the CPU and in bfloat16 on a GPU, by default."""
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    for parameter in model.parameters():
        if parameter.dim() == 1:  # Norms and biases start out without an effect.
            parameter.data += 0.2 * torch.randn_like(parameter)
    dtype = dtype or (torch.float32 if device == "cpu" else torch.bfloat16)
    for parameter in model.parameters():  # RoPE's frequencies stay in float32, as when loading.
        parameter.data = parameter.data.to(dtype)
    return model.to(device).eval()


def random_ids(*shape, device="cpu"):
    return torch.randint(3, VOCABULARY, shape).to(device)


def left_padded(prompts, width=None):
    """The ids and their mask."""
    width = width or max(map(len, prompts))
    ids = torch.stack([torch.nn.functional.pad(each, (width - len(each), 0)) for each in prompts])
    return ids, (ids != 0).long()


def decoded(decoder, ids, prompt_length):
    """The logits after the prompt and after each later token, as [B, steps, vocabulary]."""
    first = decoder.prefill(ids[:, :prompt_length])
    return torch.stack([first, *map(decoder.step, ids[:, prompt_length:].T)], 1)


@torch.no_grad()
def forward(model, ids, prompt_length):
    """The same from the model's forward over all the tokens."""
    return model(ids).logits[:, prompt_length - 1 :].float()


def assert_same_logits(actual, expected):
    """For float32 models."""
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)
