"""The manual's Python examples run."""

import re

import pytest
import torch

from tests.oracle import ROOT

PAGES = ["api", "blas", "models", "sparse", "tuning"]


@pytest.mark.parametrize("page", ["README.md", *(f"docs/{name}.md" for name in PAGES)])
def test_examples(page):
    if page == "docs/models.md":
        pytest.importorskip("transformers")
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    assert blocks
    if (
        "invariant" in "".join(blocks)
        and torch.cuda.is_available()
        and torch.cuda.get_device_capability() != (9, 0)
    ):
        pytest.skip("batch invariance needs a Hopper GPU")
    exec("\n".join(blocks), {})
