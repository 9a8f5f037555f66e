"""`DriftLog`: the statistics under `drift/` and the recording, for any subclass of Transformers' `Trainer`."""

from typing import Any

import torch
from torch import Tensor
from transformers import Trainer

from rlkernels.integrations.trl.recording import Recording
from rlkernels.objectives import DPPO, PPO
from rlkernels.ops.tokens.drift_accumulator import DriftAccumulator


class DriftLog(Trainer):
    """Goes before TRL's trainer among a class's bases, and writes to that trainer's `_metrics`.

    A log line covers all tokens since the last one, on all ranks, so its maxima and quantiles are exact. That keeps 4
    bytes a token on the device until the next line, so with `logging_strategy="no"` training keeps no quantiles. A
    statistic of an empty set is left out.

    The ranks pool their tokens at points of the loop that all of them pass. `log` is not one: a callback may call it
    on one rank alone.
    """

    _metrics: dict[str, dict[str, list[Any]]]

    def _start_drift_log(self) -> None:
        self._drift: dict[str, DriftAccumulator] = {}
        self._recording = None
        if (directory := getattr(self.args, "record_dir", None)) is not None:
            self._recording = Recording(directory, self.accelerator.process_index, self.accelerator.num_processes)
            self.add_callback(self._recording)

    @property
    def _mode(self) -> str:
        return "train" if self.model.training else "eval"

    def _add_drift(self, *tokens: Tensor, dppo: DPPO, ppo: PPO, slot: int | None, **more: Any) -> None:
        """Takes one micro-batch as `drift_stats` does. `slot` is its place in its generation; None if never reused."""
        if self._mode not in self._drift:
            # Quantiles keep a float a token until the next log line, which without logging is the end of the run.
            unbounded = self.model.training and self.args.logging_strategy == "no"
            self._drift[self._mode] = DriftAccumulator(quantiles=()) if unbounded else DriftAccumulator()
        self._drift[self._mode].update(*tokens, dppo=dppo, ppo=ppo, **more)
        if self._recording is not None and self.model.training:
            self._recording.add_micro_batch(*tokens, slot=slot, dppo=dppo, ppo=ppo, **more)

    def _pool_drift(self, mode: str) -> None:
        if mode in self._drift:
            group = torch.distributed.group.WORLD if self.accelerator.num_processes > 1 else None
            for name, value in self._drift.pop(mode).compute(group).to_dict(drop_none=True).items():
                self._metrics[mode]["drift/" + name] = [value]

    def _maybe_log_save_evaluate(self, *args: Any, **keywords: Any) -> None:
        if self.control.should_log or self.control.should_training_stop:  # the run's summary is a log line too
            self._pool_drift("train")
        super()._maybe_log_save_evaluate(*args, **keywords)

    def evaluation_loop(self, *args: Any, **keywords: Any) -> Any:
        output = super().evaluation_loop(*args, **keywords)
        self._pool_drift("eval")
        return output

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if self.accelerator.num_processes == 1:
            self._pool_drift(self._mode)
        super().log(logs, start_time)
