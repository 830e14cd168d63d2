import pytest
import torch


@pytest.fixture(scope="session")
def dense_checkpoint(tmp_path_factory):
    """A small Llama in bfloat16, in several files."""
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=128,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.05,
    )
    folder = tmp_path_factory.mktemp("dense")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1MB")
    return folder
