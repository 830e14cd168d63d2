"""Models that differ from Llama in their names, ties, dtypes and initialisers."""

import copy

import pytest
import torch

from tests.checkpoints.test_loading import packed_weights
from torch_ops import nn, pack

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


@pytest.mark.parametrize("name", ["MixtralForCausalLM", "NomicBertModel"])
def test_stock_transformers_reads_a_family_whose_tensors_it_reshapes(name, tmp_path):
    pytest.importorskip("compressed_tensors")
    model = tiny(name)
    nn.pack(model, "int8", progress=False)
    model.save_pretrained(tmp_path)
    stock, info = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(info.values())
    assert (output_of(stock) - output_of(model)).norm() < 0.02 * output_of(model).norm()


def test_an_unpacked_model_is_saved_under_its_original_names_again(tmp_path):
    model = tiny("MixtralForCausalLM")
    nn.pack(model, "int8", progress=False)
    model.save_pretrained(tmp_path)
    nn.unpack(model, progress=False)
    model.save_pretrained(tmp_path)
    assert b"experts.1.w1.weight" in (tmp_path / "model.safetensors").read_bytes()


@pytest.mark.parametrize("name", ["BertForMaskedLM", "BartForConditionalGeneration"])
def test_a_quantised_head_leaves_the_other_ties_loadable(name, tmp_path):
    model = tiny(name)
    nn.pack(model, "int8", progress=False)
    head = model.get_output_embeddings()
    head.weight = torch.nn.Parameter(pack(head.weight.detach(), "int8"), requires_grad=False)
    model.save_pretrained(tmp_path / "tied")
    loaded = nn.from_pretrained(tmp_path / "tied")
    loaded.save_pretrained(tmp_path / "untied")
    assert torch.equal(output_of(nn.from_pretrained(tmp_path / "untied")), output_of(loaded))


def test_a_layer_that_would_overflow_float16_stays_in_float32(tmp_path, monkeypatch):
    dense = tiny("T5ForConditionalGeneration", torch.float32)
    dense.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5
    dense.save_pretrained(tmp_path / "dense")
    # Packing afterwards would need room for all such layers in float32.
    monkeypatch.setattr("torch_ops.nn._pack._pack_shared_weight", None)
    model = nn.from_pretrained(tmp_path / "dense", format="int8", dtype=torch.float16)
    for name, weight in packed_weights(model).items():
        assert weight.dtype == (torch.float32 if name.endswith(".wo") else torch.float16)
    assert (output_of(model) - output_of(dense)).norm() < 0.05 * output_of(dense).norm()
    assert_loads_back(model, tmp_path / "packed")


@pytest.mark.filterwarnings("ignore:save_pretrained. a weight has a short last group")
@pytest.mark.parametrize("format", ["int4", "int8", "fp8", "mxfp4"])
def test_odd_sizes_load_back(format, tmp_path):
    model = tiny("Phi3ForCausalLM", intermediate_size=331)
    nn.pack(model, format, progress=False)
    assert_loads_back(model, tmp_path)


def test_an_encoder_decoder_whose_class_was_renamed_is_loaded(tmp_path):
    model = tiny("T5ForConditionalGeneration")
    model.save_pretrained(tmp_path)
    loaded = nn.from_pretrained(tmp_path, architectures=["T5WithLMHeadModel"])
    assert isinstance(loaded, type(model))
