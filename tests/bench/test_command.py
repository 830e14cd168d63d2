"""python -m torch_ops bench"""

import json
import os

import pytest

from tests.support.oracle import run_python
from torch_ops.__main__ import main

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "vocab_size": 320,
}
MIXTURE = LLAMA | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 4,
    "num_experts_per_tok": 3,
}
GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 2, "vocab_size": 99}
SEEING = {
    "model_type": "llava",
    "architectures": ["LlavaForConditionalGeneration"],
    "text_config": LLAMA,
    "vision_config": {"model_type": "clip_vision_model", "num_hidden_layers": 1},
}
SPEAKING = {
    "model_type": "qwen2_5_omni",
    "architectures": ["Qwen2_5OmniForConditionalGeneration"],
    "thinker_config": {"text_config": LLAMA | {"model_type": "qwen2_5_omni_text"}},
}
LLAMA_LAYERS = {
    "128+32+32 x 128": 3,
    "128 x 128": 3,
    "256+256 x 128, gated": 3,
    "128 x 256": 3,
    "320 x 128": 1,
}


@pytest.fixture
def bench(tmp_path):
    def run(*words):
        main(["bench", *map(str, words), "--json", str(tmp_path / "times.json")])
        return json.loads((tmp_path / "times.json").read_text())["results"]

    return run


@pytest.fixture
def folder_with(tmp_path):
    pytest.importorskip("transformers")

    def write(config, encoding="utf-8"):
        (tmp_path / "config.json").write_text(json.dumps(config), encoding)
        return tmp_path

    return write


def calls_by_layer(rows):
    return {row["layer"]: row["calls"] for row in rows if row["name"] != "total"}


def test_shapes(without_gpu, bench, capsys):
    without_gpu["int4"] = 16.0
    rows = bench("--m", 8, 1, 8, "64x128", "32+16X128", "--formats", "dense", "int4")
    assert [(row["layer"], row["m"]) for row in rows] == [
        (layer, m) for layer in ("64 x 128", "32+16 x 128") for m in (1, 8)
    ]
    assert rows[0]["us"] == {"torch": 12, "dense": 8, "int4": 16}
    assert rows[0]["floor_us"]["dense"] == round(2 * (64 * 128 + 64 + 128) / 1e5, 2)
    assert rows[0]["floor_us"]["int4"] < rows[0]["floor_us"]["dense"] / 2
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert ["1", "dense", "12.0", "8.0", "0.2", "1.50"] in lines
    assert [line[1] for line in lines if line[-2:] == ["0.75", "LOSS"]] == ["int4"] * 4
    assert " ".join(lines[-3]) == "Slower than PyTorch in 4 of 8 cases."
    assert lines[-1][:2] == ["Worst:", "0.75"]


def test_gated_shapes_in_float16(without_gpu, bench):
    (row,) = bench("64x128", "--gated", "--dtype", "fp16", "--m", 2)
    assert (row["layer"], [*row["us"]]) == ("64+64 x 128, gated", ["torch", "dense", "int4"])


def test_a_models_total_leaves_its_head_unrounded(without_gpu, bench, folder_with):
    *rows, total = bench("--m", 2, "--formats", "lossless", "int4", folder_with(LLAMA))
    assert calls_by_layer(rows) == LLAMA_LAYERS
    assert rows[0]["name"] == "q_proj + k_proj + v_proj"
    assert [*rows[-1]["us"]] == ["torch", "lossless", "dense"]
    assert total["us"] == {"torch": 13 * 12, "lossless": 13 * 6, "int4": 12 * 4 + 8}


@pytest.mark.parametrize(
    ("config", "layers"),
    [
        (
            MIXTURE,
            {"128+32+32 x 128": 3, "128 x 128": 3, "3 of 4 experts, 256 x 128": 3, "320 x 128": 1},
        ),
        (
            GPT2,
            {
                f"{n} x {k}, bias, transposed": 2
                for n, k in [(192, 64), (64, 64), (256, 64), (64, 256)]
            }
            | {"99 x 64": 1},
        ),
        (SEEING, LLAMA_LAYERS),
        (SEEING | {"architectures": None}, LLAMA_LAYERS),
        (
            SPEAKING,
            {key.replace("32 x 128", "32 x 128, bias"): n for key, n in LLAMA_LAYERS.items()},
        ),
        (LLAMA | {"quantization_config": {"quant_method": "gptq", "bits": 4}}, LLAMA_LAYERS),
    ],
    ids=["mixture", "gpt2", "with vision", "with no class named", "with speech", "quantised"],
)
def test_the_layers_of_other_models(config, layers, without_gpu, bench, folder_with):
    assert calls_by_layer(bench(folder_with(config), "--m", 2, "--formats", "int4")) == layers


def test_experts_have_one_floor_whether_or_not_others_round_x(without_gpu, bench, folder_with):
    without_gpu |= {"fp8": 1.0, "fp8+x": 1.0}
    rows = bench(folder_with(MIXTURE), "--m", 600, "--formats", "fp8", "fp8+x")
    (floors,) = (row["floor_us"] for row in rows if row["name"] == "experts")
    assert floors["fp8"] == floors["fp8+x"]


def test_weights_that_were_not_timed_are_owned_up_to(without_gpu, bench, folder_with, capsys):
    bench(folder_with(MIXTURE), "--m", 1, "--dtype", "float16")
    assert "88% of the model's matrix weights were NOT timed" in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_file_as_editors_save_it(encoding, without_gpu, bench, folder_with):
    path = folder_with(LLAMA, encoding) / "config.json"
    assert calls_by_layer(bench(path, "--m", 1, "--formats", "dense")) == LLAMA_LAYERS


def test_the_plot(without_gpu, bench, folder_with, tmp_path):
    pytest.importorskip("matplotlib")
    bench(folder_with(LLAMA), "--m", 1, 4, "--plot", tmp_path / "2x.svg")
    picture = (tmp_path / "2x.svg").read_text()
    assert all(each in picture for each in ("lossless", "at the floor", "layers together"))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["64x0"], "expected N x K such as 6144x4096, got '64x0'"),
        (["64*128"], "expected N x K"),
        (["64", "128"], "expected N x K"),
        (["64x128", "some/model"], "expected N x K such as 6144x4096, got 'some/model'"),
        (["64x128", "--m", "0"], "expected a positive number"),
        (["64+64x128", "--gated"], "one N for a gated layer"),
        (["some/model", "--gated"], "--gated only with shapes"),
        (["./no/such"], "No such file"),
        (["--formats", "int3"], "invalid choice"),
        (["--formats", "lossless", "--dtype", "float16"], "takes only bfloat16"),
        (["--json", "no/such/times.json"], "cannot write to no/such"),
        (["--json", "."], "is a folder"),
        (["--plot", "times.txt"], "plot"),
        (["--json", "a.png", "--plot", "./a.png"], "two files"),
    ],
)
def test_bad_arguments_stop_it_before_it_measures(
    words, message, without_gpu, capsys, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(SystemExit) as stop:
        main(["bench", *words])
    printed = capsys.readouterr()
    assert message in printed.err
    assert (bool(stop.value.code), printed.out, os.listdir()) == (True, "", [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (None, "No such file"),
        ('{"model_type": "llama",}', "line 1 column"),
        ("[]", "cannot read the config"),
        ('{"model_type": "unheard_of"}', "unheard_of"),
        ('{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
        ('{"model_type": "llama", "hidden_act": "unheard_of"}', "cannot build a model"),
        ('{"model_type": "llama", "intermediate_size": 0}', "gate_proj has an empty weight"),
        ('{"model_type": "resnet"}', "found no linear layer"),
    ],
)
def test_a_bad_config(text, message, without_gpu, tmp_path, capsys):
    pytest.importorskip("transformers")
    if text:
        (tmp_path / "config.json").write_text(text)
    with pytest.raises(SystemExit):
        main(["bench", str(tmp_path)])
    assert message in capsys.readouterr().err


def test_it_says_that_it_needs_a_gpu():
    result = run_python("-m", "torch_ops", "bench", succeeds=False, CUDA_VISIBLE_DEVICES="")
    assert "needs a CUDA device" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.hopper
def test_a_mixture_on_the_gpu(bench, folder_with):
    config = MIXTURE | {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 8192}
    rows = bench(folder_with(config), "--m", 3, "--formats", "dense", "int4", "--rounds", 1)
    assert len(rows) == 5
    assert all(row["floor_us"]["dense"] > 0 and row["us"]["dense"] > 0 for row in rows)


@pytest.mark.hopper
@pytest.mark.alone
def test_nothing_beats_the_floor_and_a_large_weight_comes_close(bench):
    for row in bench("28672x4096", "--m", 1, 4096, "--formats", "dense", "int8"):
        assert all(0.5 < floor / row["us"][name] < 1.02 for name, floor in row["floor_us"].items())
