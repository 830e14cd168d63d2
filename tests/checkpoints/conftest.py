import pytest
import torch

from tests.support.models import small_config


@pytest.fixture(scope="session")
def dense_checkpoint(tmp_path_factory):
    """A small Llama in bfloat16, in several files."""
    transformers = pytest.importorskip("transformers")
    config = small_config(
        vocab_size=128, hidden_size=256, intermediate_size=384, initializer_range=0.05
    )
    folder = tmp_path_factory.mktemp("dense")
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="1MB")
    return folder
