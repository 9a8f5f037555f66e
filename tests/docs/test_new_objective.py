"""Follows "Adding an objective" in a copy of the tree."""

import re
import shutil
import sys

import pytest

from tests.docs.pages import ROOT, adds_an_objective, code_blocks
from tests.docs.shell import commands, run_process
from tests.support.targets import KERNELS

BLOCKS = list(filter(adds_an_objective, code_blocks(ROOT / "docs" / "contributing.md")))
COMMANDS = [words for block in BLOCKS if block.language == "sh" for words in commands(block.text)]


def apply(diff, root):
    """The diffs have no line numbers and only add lines, so each hunk's context must occur once in its file."""
    for section in f"\n{diff}".split("\n+++ ")[1:]:
        name, _, hunks = section.partition("\n")
        text = (root / name).read_text(encoding="utf-8")
        for hunk in hunks.split("\n@@\n"):
            lines = hunk.splitlines()
            before = "".join(f"\n{line[1:]}" for line in lines if not line.startswith("+"))
            assert text.count(before) == 1, f"{name} must hold this once: {before}"
            text = text.replace(before, "".join(f"\n{line[1:]}" for line in lines))
        (root / name).write_text(text, encoding="utf-8")


@pytest.fixture
def tree(tmp_path):
    for name in ("rlkernels", "csrc", "tests"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("setup.py", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    assert {block.language for block in BLOCKS} == {"diff", "sh"}
    for block in BLOCKS:
        if block.language == "diff":
            apply(block.text, tmp_path)
    return tmp_path


def run(tree, program, *arguments):
    assert program == "python"
    return run_process(sys.executable, *arguments, cwd=tree, root=tree)


def passed(output):
    """The kernels on which a test of the new objective passed."""
    return set(re.findall(r"\[(\S+)-QuadraticRatio.* PASSED", output))


def test_the_changes_apply_and_triton_gives_the_references_bits(tree):
    pytest.importorskip("triton")
    assert passed(run(tree, *COMMANDS[-1], "--verbose", "-k", "QuadraticRatio and triton")) == {str(KERNELS[-1])}


@pytest.mark.slow
def test_it_builds_and_every_kernel_gives_the_references_bits(tree):
    build, audit, tests = COMMANDS
    run(tree, *build)
    assert "PASSED: no bit differs" in run(tree, *audit)
    assert passed(run(tree, *tests, "--verbose")) == set(map(str, KERNELS))
