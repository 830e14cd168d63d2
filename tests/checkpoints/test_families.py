"""Models that differ from Llama in their names, ties, dtypes and initialisers."""

import copy

import pytest
import torch

from tests.checkpoints.test_loading import packed_weights
from torch_ops import nn

transformers = pytest.importorskip("transformers")

_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
_BLOCKS = {**_SIZES, "num_attention_heads": 2}
_TEXT = {**_BLOCKS, "vocab_size": 67, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_TEXT, "num_key_value_heads": 2}
_SEQUENCES = {"vocab_size": 67, "d_model": 128}
FAMILIES = {
    "Phi3ForCausalLM": _DECODER,
    "Gemma3ForConditionalGeneration": {  # Its stored names differ from its own.
        "text_config": {**_DECODER, "head_dim": 64},
        "vision_config": {**_BLOCKS, "image_size": 28, "patch_size": 14},
        "mm_tokens_per_image": 4,
    },
    "MixtralForCausalLM": {**_DECODER, "num_local_experts": 2},  # Stored expert by expert.
    "NomicBertModel": _TEXT,  # Its q, k and v are stored as one.
    "BertForMaskedLM": _TEXT,
    "BartForConditionalGeneration": {**_SEQUENCES, "encoder_layers": 1, "decoder_layers": 1},
    "T5ForConditionalGeneration": {**_SEQUENCES, "d_ff": 128, "num_layers": 1},
}


def tiny(name, dtype=torch.bfloat16, **changes):
    model_class = getattr(transformers, name)
    config = model_class.config_class(**copy.deepcopy(FAMILIES[name]) | changes)
    return model_class._from_config(config, dtype=dtype).eval()


@torch.no_grad()
def output_of(model):
    ids = torch.arange(3, 15).view(2, 6)
    targets = {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}
    return model(input_ids=ids, **targets)[0].float()


def assert_loads_back(model, folder):
    model.save_pretrained(folder)
    loaded = nn.from_pretrained(folder)
    assert packed_weights(loaded).keys() == packed_weights(model).keys()
    assert [each.dtype for each in loaded.parameters()] == [p.dtype for p in model.parameters()]
    assert torch.equal(output_of(loaded), output_of(model))


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_is_packed_while_it_loads_and_loads_back(name, tmp_path):
    tiny(name).save_pretrained(tmp_path / "dense")
    expected = getattr(transformers, name).from_pretrained(tmp_path / "dense")
    nn.pack(expected, "int4", progress=False)
    model = nn.from_pretrained(tmp_path / "dense", format="int4")
    assert torch.equal(output_of(model), output_of(expected))
    assert_loads_back(model, tmp_path / "packed")
