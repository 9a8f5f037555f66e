"""A whole optimiser step on fixed rollouts, beside stock TRL's, with clocks around the head and the loss."""

from functools import partial

import pytest
import torch

from benchmarks.harness.contest import Case, ours, rival
from benchmarks.harness.machine import DEVICE, ON_GPU, has_bfloat16_products, now
from benchmarks.model import model_folder

N_SEQUENCES, PROMPT_TOKENS, COMPLETION_TOKENS = 8, 64, 128


def rollouts(vocab_size, prompt_tokens, completion_tokens):
    """Evenly spread lengths. A quarter have zero advantage, and their mean length is near that of all."""
    torch.manual_seed(0)
    with DEVICE:
        lengths = torch.linspace(completion_tokens / 4, completion_tokens, N_SEQUENCES).round()
        mask = (torch.arange(completion_tokens) < lengths[:, None]).long()
        return {
            "prompt_ids": torch.randint(vocab_size, (N_SEQUENCES, prompt_tokens)),
            "prompt_mask": torch.ones(N_SEQUENCES, prompt_tokens, dtype=torch.long),
            "completion_ids": torch.randint(vocab_size, mask.shape),
            "completion_mask": mask,
            "advantages": torch.tensor([1.0, 0.0, -1.0, 0.5, -0.5, 1.0, 0.0, -1.0]),
            "num_items_in_batch": mask.sum(),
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
            per_device_train_batch_size=N_SEQUENCES,
            num_generations=N_SEQUENCES,
            report_to=[],
        )
        args._n_gpu = int(ON_GPU)  # or a machine with several would wrap the model in DataParallel
        trainer = host.GRPOTrainer(model_folder(), lambda **_: [], args, Dataset.from_dict({"prompt": ["unused"]}))
        inputs = rollouts(trainer.model.config.vocab_size, *((4, 4) if quick else (PROMPT_TOKENS, COMPLETION_TOKENS)))
        trainer._prepare_inputs = lambda _: inputs
        trainer.current_gradient_accumulation_steps = 1
        trainer.create_optimizer()
        self._trainer, self._clock = trainer, {}

        score = trainer._get_per_token_logps_and_entropies

        def timed_score(*arguments, **keywords):
            scores = score(*arguments, **keywords)
            self._time_from("logprobs", scores[0])
            return scores

        trainer._get_per_token_logps_and_entropies = timed_score
        trainer.model.base_model.register_forward_hook(lambda _, __, out: self._time_from("hidden", out[0]))

    def _time_from(self, name, tensor):
        """Until the gradient of `tensor` is known, which covers all that is computed from it, both ways."""
        start = now()
        tensor.register_hook(lambda _: self._clock.update({name: now() - start}))

    def __call__(self):
        trainer = self._trainer
        trainer.training_step(trainer.model, None, None)
        norm = trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        return float(norm)

    def parts(self):
        return {"head": self._clock["hidden"] - self._clock["logprobs"], "loss": self._clock["logprobs"]}


def check(tolerance, theirs, expected):
    assert theirs == pytest.approx(expected, rel=tolerance), f"gradient norm {theirs:.6g} for {expected:.6g}"


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_optimiser_step(bench, quick, dtype, tmp_path, monkeypatch):
    if dtype == "bfloat16" and not (quick or has_bfloat16_products()):
        pytest.skip("without bfloat16 instructions a step takes minutes")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    trl = pytest.importorskip("trl")
    import rlkernels.integrations.trl

    fused, stock = (Step(host, dtype, tmp_path, quick) for host in (rlkernels.integrations.trl, trl))
    contenders = [ours(fused, parts=fused.parts), rival("TRL", stock, parts=stock.parts)]
    agrees = partial(check, 1e-4 if dtype == "float32" else 2e-2)
    case = Case(f"TRL step, {dtype}", (), contenders, agrees, seconds=2 if ON_GPU else 16, fresh_memory=True)
    bench(f"trl/{dtype}", case)
