"""A whole optimiser step on fixed rollouts, beside stock TRL's.

The batches are those of test_model.py, and there is no activation checkpointing. Each trainer cuts a batch into two
micro-batches in its own way, and the two must give the same gradient norm. Memory is the peak above the weights and the
optimiser's state, so it includes the gradients.
"""

from functools import partial

import pytest

from benchmarks.harness.contest import Case, ours, rival
from benchmarks.harness.machine import ON_GPU
from benchmarks.harness.section import Headline, Section
from benchmarks.model import model_folder
from benchmarks.test_model import BATCHES, GROUP_SIZE, LONG, SHORT, TURNS, rollouts

MICRO_BATCHES = 2
DTYPES = "float32", "bfloat16"


def label_of(batch, dtype):
    return f"TRL step, {batch.removeprefix('Model, ')}, {dtype}"


SECTION = Section(
    "A TRL step",
    """
    This is one GRPO step of SmolLM2-135M-Instruct with AdamW and TRL's default loss, without generation. A batch is
    four groups of four rollouts, and one group has zero advantage. Completions have 16 to 64 tokens, after a short
    prompt of 32 or a long one of 128. Branching turns are conversations that share their first turns.

    **Part of this gain comes from the CPU.** Without its Triton kernels, TRL's head is slow and also scores the prompts
    and the padding.
    """,
    order=10,
    headlines=[
        Headline(
            [label_of(batch, dtype) for dtype in DTYPES for batch in (SHORT, LONG, TURNS)],
            "A whole GRPO training step",
            {"TRL": "stock TRL"},
        )
    ],
)


def as_generation(batch):
    """In the form in which TRL holds the rollouts that it has sampled and rewarded."""
    start = int(batch.mask.any(0).nonzero()[0])
    return {
        "prompt_ids": batch.input_ids[:, :start],
        "prompt_mask": batch.attention_mask[:, :start].long(),
        "completion_ids": batch.input_ids[:, start:],
        "completion_mask": batch.attention_mask[:, start:].long(),
        "tool_mask": batch.mask[:, start:].long(),
        "advantages": batch.advantages,
        "num_items_in_batch": batch.mask.sum(),
    }


class Step:
    """Gives the gradient's norm. At a learning rate of 0 the optimiser does all its work and every step is the same."""

    def __init__(self, host, dtype, output_dir, quick):
        from datasets import Dataset

        args = host.GRPOConfig(
            str(output_dir),
            model_init_kwargs={"dtype": dtype} | ({"num_hidden_layers": 1} if quick else {}),
            use_cpu=not ON_GPU,
            bf16=False,
            activation_checkpointing=False,
            learning_rate=0.0,
            per_device_train_batch_size=8,
            gradient_accumulation_steps=MICRO_BATCHES,
            num_generations=GROUP_SIZE,
            report_to=[],
        )
        args._n_gpu = int(ON_GPU)  # or a machine with several would wrap the model in DataParallel
        trainer = host.GRPOTrainer(model_folder(), lambda **_: [], args, Dataset.from_dict({"prompt": ["unused"]}))
        trainer._generate_and_score_completions = as_generation
        trainer.current_gradient_accumulation_steps = MICRO_BATCHES
        trainer.model.train()
        trainer.create_optimizer()
        self._trainer = trainer

    def __call__(self, batch):
        trainer = self._trainer
        for _ in range(MICRO_BATCHES):
            trainer.training_step(trainer.model, batch, None)
        norm = trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return float(norm)


def check(tolerance, theirs, expected):
    assert theirs == pytest.approx(expected, rel=tolerance), f"gradient norm {theirs:.6g} for {expected:.6g}"


@pytest.mark.parametrize("batch", [SHORT, LONG, TURNS])
@pytest.mark.parametrize("dtype", DTYPES)
def test_optimiser_step(bench, quick, dtype, batch, tmp_path, monkeypatch):
    bench.skip_emulated(label_of(batch, dtype), dtype)
    if quick and batch != LONG:
        pytest.skip("in a quick run the batches are all the same")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    trl = pytest.importorskip("trl")
    import rlkernels.integrations.trl

    fused, stock = (Step(host, dtype, tmp_path, quick) for host in (rlkernels.integrations.trl, trl))
    small = (rollouts([(2, GROUP_SIZE, False)], 1, 2),)
    inputs = small if quick else (BATCHES[batch](),)
    agrees = partial(check, 1e-4 if dtype == "float32" else 2e-2)
    case = Case(inputs, [ours(fused), rival("TRL", stock)], agrees, small_inputs=small, fresh_memory=True)
    bench(label_of(batch, dtype), case)
