"""A whole RLOO step on fixed rollouts, beside stock TRL's.

The step is the pass for the old log-probs, the loss, the backward and AdamW, on SmolLM2-135M-Instruct in float32. The
batch is that of test_model.py with short prompts, in which one group has equal rewards. There is no KL penalty, no
gradient checkpointing and no padding beyond the longest sequence. The two trainers must give the same gradient norm.

On a CPU, TRL's head is slower than plain torch, and scores the prompts and the padding, which its Triton head skips.
The backbone's padding, repeated prompts and backward of sequences without an advantage are the same on any device.
"""

import pytest

from benchmarks.harness.contest import Case, ours, rival
from benchmarks.harness.machine import ON_GPU
from benchmarks.harness.section import Section
from benchmarks.model import model_folder
from benchmarks.test_model import BATCHES, GROUP_SIZE, GROUPS, SHORT, rollouts

STEP = "RLOO step"
SECTION = Section(
    "A TRL step",
    """
    The RLOO step has the short prompts, and includes the pass for the old log-probs.
    """,
    order=11,
)


class Step:
    """Gives the gradient's norm. At a learning rate of 0 the optimiser does all its work and every step is the same."""

    def __init__(self, host, output_dir, quick):
        from datasets import Dataset

        args = host.RLOOConfig(
            str(output_dir),
            model_init_kwargs={"dtype": "float32"} | ({"num_hidden_layers": 1} if quick else {}),
            use_cpu=not ON_GPU,
            bf16=False,
            activation_checkpointing=False,
            pad_to_multiple_of=None,
            beta=0.0,
            learning_rate=0.0,
            per_device_train_batch_size=GROUPS * GROUP_SIZE,
            num_generations=GROUP_SIZE,
            report_to=[],
        )
        args._n_gpu = int(ON_GPU)  # or a machine with several would wrap the model in DataParallel
        dataset = Dataset.from_dict({"prompt": ["unused"]})
        self._trainer = trainer = host.RLOOTrainer(model_folder(), lambda score, **_: score, args, dataset)
        trainer.current_gradient_accumulation_steps = 1
        trainer.create_optimizer()

    def __call__(self, input_ids, attention_mask, _old_logprobs, rewards, mask):
        trainer = self._trainer
        prompts, completions = (
            [ids[kept].tolist() for ids, kept in zip(input_ids, part, strict=True)]
            for part in (attention_mask & ~mask, mask)
        )
        trainer._generate = lambda texts: (prompts, completions, texts)
        trainer.training_step(trainer.model, [{"prompt": "", "score": score} for score in rewards.tolist()], None)
        norm = trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return float(norm)


def check(theirs, expected):
    assert expected > 0 and theirs == pytest.approx(expected, rel=1e-3), (
        f"gradient norm {theirs:.6g} for {expected:.6g}"
    )


def test_optimiser_step(bench, quick, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    trl = pytest.importorskip("trl")
    import rlkernels.integrations.trl

    fused, stock = (Step(host, tmp_path, quick) for host in (rlkernels.integrations.trl, trl))
    small = rollouts([(1, GROUP_SIZE, False)], 1, 2)
    inputs = small if quick else BATCHES[SHORT]()
    bench(STEP, Case(inputs, [ours(fused), rival("TRL", stock)], check, small_inputs=small, fresh_memory=True))
