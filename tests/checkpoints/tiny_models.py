"""What the writers share."""

import io
import tempfile
import zipfile
from pathlib import Path

import torch

VOCABULARY = 128


def random_model(dtype, model_type="llama", tied=False, one_signed_rows=False):
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        model_type,
        vocab_size=VOCABULARY,
        hidden_size=256,
        intermediate_size=384,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        initializer_range=0.05,
        tie_word_embeddings=tied,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1:
            # As initialised, a bias or a norm that was never loaded would pass.
            parameter.normal_(0 if name.endswith("bias") else 1, 0.05)
        elif one_signed_rows and "proj" in name:
            # These get the lowest and highest zero points: first, last and adjacent in a word.
            parameter[[0, 11, 12, 23]] = parameter[[0, 11, 12, 23]].abs()
            parameter[[1, 13, 31]] = -parameter[[1, 13, 31]].abs()
    return model


def write_missing(root, settings, write):
    """Calls `write(folder, **settings[name])`, which returns the expected weights."""
    for name, arguments in settings.items():
        target = Path(root) / name
        if target.exists():
            continue
        with tempfile.TemporaryDirectory(dir=root) as scratch:
            folder = Path(scratch) / name
            _save_deflated(write(folder, **arguments), folder / "expected.pt")
            folder.rename(target)


def _save_deflated(tensors, path):
    # torch.load reads a deflated archive too, and these values shrink to under half.
    plain = io.BytesIO()
    torch.save({name: tensor.contiguous() for name, tensor in tensors.items()}, plain)
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w") as target:
        for entry in source.namelist():
            target.writestr(entry, source.read(entry), zipfile.ZIP_DEFLATED, compresslevel=3)
