"""Pickles hold plain codes and scales."""

import io
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

from tests.support.oracle import assert_equal
from tests.support.packed import BY_NAME, FEW, VARIANTS, exact_weight, value_of
from torch_ops import PackedWeight, pack
from torch_ops.packing import _saving


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    file.seek(0)
    return file


@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_round_trip(variant, device):
    for shape in [(130, 201), (2, 3, 64), (0, 64), (5, 0)]:
        weight, value = exact_weight(variant, *shape, device=device)
        loaded = torch.load(saved(weight), weights_only=True)
        assert type(loaded) is PackedWeight
        assert (loaded.dtype, loaded.device) == (weight.dtype, weight.device)
        assert (loaded.format, loaded.group_size) == (weight.format, weight.group_size)
        assert loaded._layout == weight._layout or variant.format == "lossless"
        assert_equal(loaded.unpack(torch.float64), value)
        assert torch.equal(pickle.loads(pickle.dumps(weight)), weight)


def test_parameters_transposes_and_unsigned_codes_stay_what_they_are():
    codes = torch.randint(16, (8, 64)).byte()
    weight = PackedWeight.from_codes("int4", codes, torch.rand(8), dtype=torch.float16)
    parameter, transpose = pickle.loads(pickle.dumps([nn.Parameter(weight, False), weight.t()]))
    assert isinstance(parameter, nn.Parameter)
    assert_equal(parameter.to_codes()[0], codes)
    assert_equal(transpose.unpack(), weight.unpack().t())


@pytest.mark.parametrize("variant", FEW, ids=str)
def test_map_location(variant, device):
    weight = exact_weight(variant, 32, 256, device=device)[0]
    assert torch.load(saved(weight), map_location="meta").is_meta
    assert torch.load(saved(weight.to("meta"))).shape == weight.shape
    assert torch.equal(torch.load(saved(weight), map_location="cpu"), weight.cpu())
    assert torch.equal(torch.load(saved(weight.cpu()), map_location=device), weight)


def test_the_file_has_plain_codes_two_to_a_byte():
    weight = exact_weight(BY_NAME["int4-128"], 256, 1024)[0]
    record, codes = _saving.to_record(weight._contents), weight.to_codes()[0]
    assert_equal(record["codes"][0], (codes[:, ::2] & 15 | codes[:, 1::2] << 4).byte())
    assert len(saved(weight).getvalue()) < 0.6 * weight.numel()
    dense = torch.randn(32, 256).bfloat16()
    assert_equal(_saving.to_record(pack(dense, "lossless")._contents)["values"][0], dense)


def test_an_unknown_version(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(_saving, "VERSION", 2)
        file = saved(pack(torch.ones(4, 32), "int8"))
    with pytest.raises(RuntimeError, match="format version 1, got version 2"):
        torch.load(file)


def test_the_legacy_format_is_refused_and_not_read_as_garbage():
    file = saved(pack(torch.ones(4, 32), "int8"), _use_new_zipfile_serialization=False)
    with pytest.raises(RuntimeError, match="legacy format"):
        torch.load(file, weights_only=False)


def test_a_file_of_version_1_still_loads():
    stored = torch.load(Path(__file__).with_name("saved_version_1.pt"), weights_only=True)
    assert len(stored) == len(FEW)
    for weight, value in stored:
        assert type(weight) is PackedWeight
        assert_equal(value_of(weight), value.double())


def test_safetensors_is_told_to_unpack(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    with pytest.raises(RuntimeError, match=r"Call \.unpack\(\) first.*save_pretrained"):
        safetensors.save_file({"w": pack(torch.ones(4, 32), "int8")}, tmp_path / "file")
