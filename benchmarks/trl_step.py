"""One optimiser step of a GRPO trainer on fixed rollouts, with clocks around its head and its loss."""

import os
import resource
import sys
import tempfile
import time
from typing import NamedTuple

import torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT_TOKENS, SHORTEST, LONGEST = 64, 32, 128


class Timing(NamedTuple):
    step: float
    head: float  # forward and backward, as is the loss
    loss: float
    peak_bytes: int
    gradient_norm: float


def rollouts(n_sequences, vocab_size):
    """Evenly spread lengths. Every fourth sequence has zero advantage, and their mean length is near that of all."""
    generator = torch.Generator().manual_seed(0)
    mask = (torch.arange(LONGEST) < torch.linspace(SHORTEST, LONGEST, n_sequences).round()[:, None]).long()
    return {
        "prompt_ids": torch.randint(vocab_size, (n_sequences, PROMPT_TOKENS), generator=generator),
        "prompt_mask": torch.ones(n_sequences, PROMPT_TOKENS, dtype=torch.long),
        "completion_ids": torch.randint(vocab_size, mask.shape, generator=generator),
        "completion_mask": mask,
        "advantages": torch.tensor([1.0, 0.0, -1.0, 0.5, -0.5, 1.0, 0.0, -1.0]).repeat(n_sequences)[:n_sequences],
        "num_items_in_batch": mask.sum(),
    }


class Step:
    """Make one in a process of its own, so that the peak memory is its alone."""

    def __init__(self, host, dtype, n_sequences):
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        import trl
        from datasets import Dataset

        import rlkernels.integrations.trl

        module = {"trl": trl, "rlkernels": rlkernels.integrations.trl}[host]
        self._output = tempfile.TemporaryDirectory()
        args = module.GRPOConfig(
            self._output.name,
            model_init_kwargs={"dtype": dtype},
            use_cpu=True,
            bf16=False,
            activation_checkpointing=False,
            per_device_train_batch_size=n_sequences,
            num_generations=n_sequences,
            report_to=[],
        )
        trainer = module.GRPOTrainer(MODEL, lambda **_: [], args, Dataset.from_dict({"prompt": ["unused"]}))
        inputs = rollouts(n_sequences, trainer.model.config.vocab_size)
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
        start = time.perf_counter()
        tensor.register_hook(lambda _: self._clock.update({name: time.perf_counter() - start}))

    def __call__(self):
        trainer, start = self._trainer, time.perf_counter()
        trainer.training_step(trainer.model, None, None)
        norm = trainer.accelerator.clip_grad_norm_(trainer.model.parameters(), trainer.args.max_grad_norm)
        trainer.optimizer.step()
        trainer.model.zero_grad()
        seconds, loss = time.perf_counter() - start, self._clock["logprobs"]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return Timing(seconds, self._clock["hidden"] - loss, loss, peak, float(norm))
