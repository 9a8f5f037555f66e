"""The head of an 8B model on a GPU, beside torch.compile. It needs no host library and no download.

The batches, the rival and the floor are those of test_head.py, with 8,192 rows of width 4,096 and a vocabulary of
151,936, in bfloat16.
"""

import pytest

from benchmarks.harness.machine import ON_GPU
from benchmarks.harness.section import Section
from benchmarks.head import N_SEQUENCES, head_case, make_inputs

N_ROWS, WIDTH, VOCAB_SIZE = 8192, 4096, 151_936
LABELS = {workload: f"Head on a GPU, {workload}" for workload in ("ragged", "dense")}
SECTION = Section(
    "The head",
    "The cases for a GPU have the head of an 8B model.",
    order=31,
)


@pytest.mark.parametrize("workload", LABELS)
def test_gpu_head(bench, quick, workload):
    if not (ON_GPU or quick):
        bench.skip(LABELS[workload], "they need a GPU")
    bench.skip_emulated(LABELS[workload], "bfloat16")
    shape = (8, 64, 1000) if quick else (N_ROWS // N_SEQUENCES, WIDTH, VOCAB_SIZE)
    inputs = make_inputs("bfloat16", *shape, ragged=workload == "ragged")
    bench(LABELS[workload], head_case(*inputs, against=["compiled"]))
