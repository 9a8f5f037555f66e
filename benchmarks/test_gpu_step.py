"""A whole step on a GPU, in bfloat16 with checkpointing, on Qwen3-8B's sizes with random weights. It needs 45 GB.

The contenders are those of test_step.py, and the lengths those of published recipes.
"""

from functools import partial

import pytest
import torch

from benchmarks import workloads
from benchmarks.harness.contest import Case, assert_near, ours, rival
from benchmarks.harness.machine import DEVICE, ON_GPU, free_bytes
from benchmarks.harness.section import Section
from benchmarks.test_step import ALONE, each_alone, inputs_of, planned

SIZES = {"vocab_size": 151_936, "hidden_size": 4096, "intermediate_size": 12_288, "num_hidden_layers": 36}
SIZES |= {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 128}
TINY = {"vocab_size": workloads.VOCAB_SIZE, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
NEEDED_BYTES = 45e9
CASES = {
    "On a GPU, a prompt of 8,192": (workloads.long_prompt, 8 / 3),
    "On a GPU, an agent with a context of 4,096": (workloads.agent, 4),
    "On a GPU, maths of up to 8,192": (workloads.maths, 4),
}
SECTION = Section("A whole step", "The cases for a GPU have real lengths and a model of 8B parameters.", order=7)


@pytest.mark.parametrize("label", CASES)
def test_gpu_step(bench, quick, label):
    transformers = pytest.importorskip("transformers", minversion="5.2")
    if not quick and not (ON_GPU and free_bytes() > NEEDED_BYTES):
        bench.skip(label, "they need a GPU of 48 GB")
    workload, scale = CASES[label]
    with DEVICE:
        config = transformers.Qwen3Config(**SIZES | (TINY if quick else {}))
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    model.gradient_checkpointing_enable()
    batch, max_tokens = inputs_of(workload(scale=1 / 128 if quick else scale), config.vocab_size)
    contenders = [ours(partial(planned, model, {})), rival(ALONE, partial(each_alone, model))]
    bench(label, Case((batch, max_tokens), contenders, partial(assert_near, tolerance=0.1)))
