"""Follows each page from the top, in an empty folder, as a reader would.

A Python block that starts with a file's name in a comment is saved as that file. A block that is neither Python nor
shell needs a check in checks.py.
"""

import re
from pathlib import Path

import huggingface_hub.constants
import pytest
import torch

from tests.docs import checks, shell, stand_ins
from tests.docs.pages import PAGES, adds_an_objective, code_blocks
from tests.integrations.trl.conftest import _fresh_accelerate  # noqa: F401


def code(page):
    return "".join(block.text for block in code_blocks(page))


# The other pages run in full by default.
ABRIDGED = [page for page in PAGES if re.search(r"SmolLM2|MiniLM|^\S*pytest ", code(page), re.MULTILINE)]


@pytest.fixture(autouse=True)
def _reader(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)
    torch.manual_seed(0)


def follow(page, brief=True):
    namespace = stand_ins.prepare(code(page), real_models=not brief)
    not_yet_run = set()
    for block in code_blocks(page):
        print(block)
        if adds_an_objective(block):
            continue
        if block.language == "sh":
            shell.run_block(block.text, brief)
            not_yet_run -= set(block.text.split())
        elif block.language != "python":
            checks.check(block)
        elif file := re.match(r"# (\S+\.py)\b", block.text):
            with open(file[1], "a", encoding="utf-8") as stream:
                stream.write(block.text)
            not_yet_run.add(file[1])
        else:
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * block.line + block.text, str(page), "exec"), namespace)
    assert not not_yet_run, "no command runs these files"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_with_tiny_models(page):
    follow(page)


@pytest.mark.slow
@pytest.mark.parametrize("page", ABRIDGED, ids=lambda page: page.name)
def test_as_written(page):
    follow(page, brief=False)


@pytest.mark.parametrize(
    ("block", "complaint"),
    [
        ("```yaml\na: 1\n```", "no test covers this block"),
        ("> ```\n> output\n> ```", "no test covers this block"),
        ("    indented", "no test covers this block"),
        ("```python\nassert False, 'it ran'\n```", "it ran"),
        ("```python\n# unused.py\n```", "no command runs"),
        ("```sh\nfrobnicate\n```", "does not know how to run frobnicate"),
        ("```sh\nmake nothing\n```", "the Makefile has no nothing"),
        ("```sh\nrlkernels drift nowhere\n```", ""),
        ("```sh\npip install '.[nothing]'\n```", ""),
        ("```text\ntopk_divergence(logprobs, old_logprobs, *, metric='kl', backend=None)\n```", ""),
        ("```text\ntopk_divergence(old_logprobs, ...)\n```", ""),
    ],
)
def test_a_wrong_or_uncovered_block_fails(block, complaint):
    page = Path("page.md")
    page.write_text(f"# Title\n\n{block}\n")
    with pytest.raises((AssertionError, pytest.fail.Exception), match=complaint or None):
        follow(page)
