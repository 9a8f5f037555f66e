"""`TrainerBase`: what each of our trainers adds to TRL's, whatever its loss."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch
import trl
from accelerate.utils import gather_object
from torch import Tensor
from transformers import Trainer

from rlkernels.integrations.trl import patches
from rlkernels.integrations.trl.metrics import Metrics
from rlkernels.integrations.trl.recording import Recording, total_rewards
from rlkernels.models.api import Work
from rlkernels.objectives import DPPO, PPO
from rlkernels.ops.tokens.drift_accumulator import DriftAccumulator

Inputs = dict[str, Any]  # a micro-batch, as TRL hands it to `compute_loss`

_TESTED_TRL = "1.20"


class TrainerBase(Trainer):
    """Goes before TRL's trainer among a class's bases, and keeps `drift/`, `work/` and the recording.

    A log line covers all tokens since the last one, on all ranks, so its maxima and quantiles are exact. That keeps 4
    bytes a token on the device until the next line, so with `logging_strategy="no"` training keeps no quantiles. A
    statistic of an empty set is left out.

    The ranks pool their tokens at points of the loop that all of them pass. `log` is not one: a callback may call it
    on one rank alone.
    """

    _stock_class: ClassVar[type]
    _metrics: dict[str, dict[str, list[Any]]]

    def __init__(self, model: Any, reward_funcs: Any, args: Any, *more: Any, **keywords: Any) -> None:
        if not trl.__version__.startswith(_TESTED_TRL + "."):
            message = f"rlkernels is tested against TRL {_TESTED_TRL}, not {trl.__version__}, whose losses may differ"
            warnings.warn(message, stacklevel=1)
        with patches.constructing(self._stock_class, args):
            super().__init__(model, reward_funcs, args, *more, **keywords)
        if hasattr(self, "ref_model") and self.beta != 0:
            patches.complete_reference_adapter(self.model)
        self._drift: dict[str, DriftAccumulator] = {}
        self._work: defaultdict[str, Counter[str]] = defaultdict(Counter)
        self._awaiting_drift: Inputs | None = None
        self._recording = None
        if (directory := getattr(self.args, "record_dir", None)) is not None:
            self._recording = Recording(directory, self.accelerator.process_index, self.accelerator.num_processes)
            self.add_callback(self._recording)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _prepare_inputs(self, inputs: Any) -> Inputs:
        self._awaiting_drift = None  # TRL may score a new generation first
        self._awaiting_drift = prepared = super()._prepare_inputs(inputs)
        return prepared

    @contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:
        with super().compute_loss_context_manager():
            yield
            # A subclass's loss took its log-probs from the model itself, which costs one more forward pass.
            if self._awaiting_drift is not None:
                inputs, self._awaiting_drift = self._awaiting_drift, None
                with torch.no_grad():
                    self._score_for_drift(inputs)

    def _score_for_drift(self, inputs: Inputs) -> None:
        """Runs the model on a micro-batch, and hands the result to `_add_drift`."""
        raise NotImplementedError

    def _add_drift(self, *tokens: Tensor, dppo: DPPO, ppo: PPO, **more: Any) -> None:
        """Takes one micro-batch as `drift_stats` does."""
        self._awaiting_drift = None
        if self._mode not in self._drift:
            # Quantiles keep a float a token until the next log line, which without logging is the end of the run.
            unbounded = self.model.training and self.args.logging_strategy == "no"
            self._drift[self._mode] = DriftAccumulator(quantiles=()) if unbounded else DriftAccumulator()
        self._drift[self._mode].update(*tokens, dppo=dppo, ppo=ppo, **more)
        if self._recording is not None and self.model.training:
            self._recording.add_micro_batch(*tokens, dppo=dppo, ppo=ppo, **more)

    def _add_work(self, work: Work) -> None:
        self._work[self._mode].update(work._asdict())

    def _record_rollouts(self, tokenizer: Any, token_ids: list[Any], mask: Any, completions: list[Any]) -> None:
        if self._recording is not None and self.model.training:
            self._recording.add_rollouts(tokenizer, token_ids, mask, completions)

    def _record_rewards(self, of_all_ranks: Tensor) -> None:
        if self._recording is not None and self.model.training:
            own = of_all_ranks.chunk(self.accelerator.num_processes)[self.accelerator.process_index]
            self._recording.add_rewards(self.state.global_step + 1, total_rewards(own, self.reward_weights))

    def _log_metrics(self, metrics: Metrics) -> None:
        for name, value in metrics.pooled(self.accelerator).items():
            self._metrics[self._mode][name].append(value)

    def _pool_statistics(self, mode: str) -> None:
        if mode in self._drift:
            group = torch.distributed.group.WORLD if self.accelerator.num_processes > 1 else None
            for name, value in self._drift.pop(mode).compute(group).to_dict(drop_none=True).items():
                self._metrics[mode]["drift/" + name] = [value]
            self._pool_work(mode)

    def _pool_work(self, mode: str) -> None:
        by_rank = gather_object([self._work.pop(mode, Counter())])
        for name in Work._fields:
            self._metrics[mode]["work/" + name] = [sum(work[name] for work in by_rank)]

    def _maybe_log_save_evaluate(self, *args: Any, **keywords: Any) -> None:
        if self.control.should_log or self.control.should_training_stop:  # the run's summary is a log line too
            self._pool_statistics("train")
        super()._maybe_log_save_evaluate(*args, **keywords)

    def evaluation_loop(self, *args: Any, **keywords: Any) -> Any:
        output = super().evaluation_loop(*args, **keywords)
        self._pool_statistics("eval")
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.accelerator.num_processes == 1:
            self._pool_statistics(self._mode)
        super().log(logs, start_time)


def overrides(trainer: TrainerBase, *names: str, only_later_bases: bool = False) -> bool:
    """Whether a subclass, or the user on this instance, has replaced one of those methods."""
    classes = type(trainer).__mro__
    ours = next(each for each in classes if "_stock_class" in vars(each))
    owners = classes[classes.index(ours) :] if only_later_bases else (trainer, *classes)
    return any(name in vars(owner) for owner in owners if owner not in ours.__mro__ for name in names)
