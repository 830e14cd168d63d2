"""The manual's Python examples run, and its links lead somewhere."""

import re

import pytest
import torch

from tests.support.oracle import ROOT

PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
EXAMPLES = {
    name: "\n".join(blocks)
    for name, path in PAGES.items()
    if (blocks := re.findall(r"```python\n(.*?)```", path.read_text(), re.DOTALL))
}
NEEDS = {"jit.md": pytest.mark.cuda_build, "cuda.md": pytest.mark.gpu}


@pytest.mark.parametrize(
    "page", [pytest.param(name, marks=NEEDS.get(name, ())) for name in EXAMPLES]
)
def test_examples(page):
    if page in ("models.md", "decoding.md"):
        pytest.importorskip("transformers")
    is_other_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0)
    if "invariant" in EXAMPLES[page] and is_other_gpu:
        pytest.skip("batch invariance needs a Hopper GPU")
    exec(EXAMPLES[page], {})


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page].read_text()):
        target = PAGES[page].parent / (file or page)
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text() if anchor else "", re.MULTILINE)
        slugs = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
        assert not anchor or anchor in slugs, f"{file}#{anchor}"
