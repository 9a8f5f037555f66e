"""TRL's update, and its whole iteration, beside stock TRL's.

An update is all that the trainer does with rollouts that it is handed, from tokenising to AdamW's step. An iteration
also generates, with Transformers, for as long as the workload's longest completion. It then trains on the workload's
own completions, since a random model never stops. There is no activation checkpointing and no KL penalty. On a CPU
nothing is padded to a multiple, which would only slow TRL down. The two trainers must give the same gradient norm.
"""

from functools import partial
from typing import NamedTuple

import pytest

import rlkernels as rk
from benchmarks import workloads
from benchmarks.harness.contest import Case, ours, rival
from benchmarks.harness.machine import ON_GPU
from benchmarks.harness.section import Headline, Section

GROUP_SIZE = 8
WORDS = ["<pad>", "<eos>", *(f"w{index}" for index in range(2, workloads.VOCAB_SIZE))]


class Setting(NamedTuple):
    trainer: str
    work: str
    workload: str
    micro_batch: int
    is_hybrid: bool = False

    @property
    def label(self):
        workload = "hybrid, " * self.is_hybrid + self.workload.lower()
        return f"{self.trainer} {self.work}, {workload}, by {self.micro_batch}"


UPDATES = [Setting("GRPO", "update", workload, size) for workload in workloads.WORKLOADS for size in (1, 2)]
HYBRID = [Setting("GRPO", "update", workload, 1, is_hybrid=True) for workload in workloads.WORKLOADS]
ITERATIONS = [Setting("GRPO", "iteration", *each) for each in (("Maths", 1), ("Long prompt", 1), ("Long prompt", 2))]
RLOO = Setting("RLOO", "update", "Long prompt", 2)
STOCK = {"TRL": "stock TRL"}
SECTION = Section(
    "A TRL step",
    """
    These are TRL's default losses with AdamW, on the models and workloads above. "By 2" means micro-batches of two. An
    iteration is an update with its generation. The tokens given are those that stock TRL runs, with its padding.
    **Part of this gain comes from the CPU**, where TRL's head lacks its Triton kernels. The counts hold on any device.
    """,
    order=10,
    headlines=[
        Headline([each.label for each in settings if each.workload == workload], f"{work}, {workload.lower()}", STOCK)
        for work, settings in (("TRL's update", UPDATES + HYBRID), ("TRL's whole iteration", ITERATIONS))
        for workload in workloads.WORKLOADS
    ],
)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, unk_token=WORDS[2]))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token=WORDS[0], eos_token=WORDS[1], padding_side="left")


class Step:
    """Gives the gradient's norm. At a learning rate of 0 the optimiser does all its work and every step is the same."""

    def __init__(self, host, setting, model, n_rollouts, output_dir, note_tokens):
        from datasets import Dataset

        args = getattr(host, setting.trainer + "Config")(
            str(output_dir),
            use_cpu=not ON_GPU,
            bf16=False,
            activation_checkpointing=False,
            beta=0.0,
            learning_rate=0.0,
            per_device_train_batch_size=setting.micro_batch,
            gradient_accumulation_steps=n_rollouts // setting.micro_batch,
            num_generations=GROUP_SIZE,
            generation_kwargs={"suppress_tokens": [0, 1]},
            report_to=[],
            **({} if ON_GPU else {"pad_to_multiple_of": None}),
        )
        args._n_gpu = int(ON_GPU)  # or a machine with several would wrap the model in DataParallel
        dataset = Dataset.from_dict({"prompt": ["unused"]})
        self._trainer = trainer = getattr(host, setting.trainer + "Trainer")(
            model, lambda score, **_: score, args, dataset, processing_class=tokenizer()
        )
        trainer.current_gradient_accumulation_steps = args.gradient_accumulation_steps
        trainer.create_optimizer()
        self._generate, self._generates = trainer._generate_single_turn, setting.work == "iteration"
        self._note_tokens, self._n_tokens = note_tokens, 0
        model.get_input_embeddings().register_forward_pre_hook(self._count)

    def _count(self, _module, inputs):
        self._n_tokens += inputs[0].numel()

    def _completions(self, completions, *arguments, **keywords):
        if self._generates:
            self._trainer.generation_config.max_new_tokens = max(map(len, completions))
            self._generate(*arguments, **keywords)
        return completions if hasattr(self._trainer, "reward_clip_range") else (completions, None, None)

    def __call__(self, rollouts):
        trainer, self._n_tokens = self._trainer, 0
        trainer._generate_single_turn = partial(self._completions, [each.completion for each in rollouts])
        rows = [{"prompt": " ".join(WORDS[id] for id in each.prompt), "score": each.advantage} for each in rollouts]
        for remaining in reversed(range(trainer.current_gradient_accumulation_steps)):
            trainer.accelerator.sync_gradients = not remaining
            trainer.training_step(trainer.model, rows, None)
        norm = trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        self._note_tokens(self._n_tokens)
        return float(norm)


def check(theirs, expected):
    assert expected > 0 and theirs == pytest.approx(expected, rel=1e-3), (
        f"gradient norm {theirs:.6g} for {expected:.6g}"
    )


@pytest.mark.parametrize("setting", [*UPDATES, *ITERATIONS, RLOO, *HYBRID], ids=lambda setting: setting.label)
def test_step(bench, quick, setting, tmp_path, monkeypatch):
    if quick and (setting.workload, setting.micro_batch) != ("Long prompt", 2):
        pytest.skip("in a quick run the workloads are much the same")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    trl = pytest.importorskip("trl")
    import rlkernels.integrations.trl

    workload = workloads.WORKLOADS[setting.workload]
    small = workload(scale=1 / 64)
    rollouts = small if quick else workload()
    sizes = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 8} if quick else {}
    build = workloads.hybrid_model if setting.is_hybrid else workloads.dense_model
    counts = {"distinct tokens": len(rk.prefix_tree(*workloads.padded(rollouts)[:2]).token_ids)}
    fused, stock = (
        Step(host, setting, build(**sizes), len(rollouts), tmp_path, partial(counts.__setitem__, name))
        for host, name in ((rlkernels.integrations.trl, "tokens run"), (trl, "tokens given"))
    )
    fused(rollouts)  # the first step on so long a batch is also compared with the model's own forward
    contenders = [ours(fused), rival("TRL", stock)]
    bench(setting.label, Case((rollouts,), contenders, check, small_inputs=(small,), fresh_memory=True, counts=counts))
