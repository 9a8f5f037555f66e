"""`make test-bfloat16`: runs tree attention's units for AVX-512, its bfloat16 products and AMX on any x86 CPU.

Their vectors become plain C++ of 16 lanes, and `stand_in_x86.h` supplies the instructions that multiply bfloat16.
"""

import sys

from tests.release.builds import build_copy, require_tools, run

# The other ops keep their real AVX-512, so nothing here may call them.
COMPILER = """#!/usr/bin/env bash
[[ "$*" =~ csrc/(tree/isa_(avx512|amx)|host/) ]] || exec g++ "$@"
for word; do [[ $word =~ ^-m(avx512|amx|fma) ]] || kept+=("$word"); done
exec g++ "${kept[@]}" -Wno-psabi -include tests/release/stand_in_x86.h
"""
DIGEST = """
import torch, rlkernels as rk
from tests.support.trees import make_states, row_of
tree = row_of((0, 200))
query, key, value, _ = make_states(tree, width=64, dtype=torch.bfloat16).values()
print(rk.tree_attention(query, key, value, tree).double().sum().item())
"""


def test_each_unit_passes_the_tests_of_tree_attention(tmp_path):
    require_tools("g++", packages="g++")
    compiler, copy = tmp_path / "g++", tmp_path / "copy"
    compiler.write_text(COMPILER)
    compiler.chmod(0o755)
    build_copy(copy, "--debug", CXX=str(compiler))
    base = {"PYTHONPATH": str(copy), "OMP_NUM_THREADS": "1"}
    units = [base, base | {"STAND_IN_AMX": "1"}]
    tests = "tests/ops/tree/test_tree_attention.py", "-k", "avx512"
    for env in units:
        run(sys.executable, "-m", "pytest", "-q", *tests, cwd=copy, env=env)

    # Each unit rounds in its own way, which shows that it was the one to run.
    units.append(base | {"RLKERNELS_CPU_ISA": "avx2"})
    assert len({run(sys.executable, "-c", DIGEST, cwd=copy, env=env, capture=True) for env in units}) == 3
