"""The config of a small transformers model, for tests that need any model of a family."""

_SIZES = {
    "vocab_size": 32,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}


def small_config(family="llama", **changes):
    from transformers import AutoConfig  # Here, so that a test can skip without it.

    return AutoConfig.for_model(family, **_SIZES | changes)
