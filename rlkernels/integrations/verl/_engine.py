"""verl's FSDP engine on our planner, with the drift statistics and the recording."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils import ulysses
from verl.utils.device import get_device_id, get_device_name
from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.utils.padding import no_padding_2_padding

from rlkernels.backends.vocab_interface import IGNORED_ID
from rlkernels.integrations.verl import _batches, _patches
from rlkernels.integrations.verl._actor_loss import ActorLoss, top_k_divergence
from rlkernels.integrations.verl._batches import Scores, Sequences, padded
from rlkernels.integrations.verl._step import WholeStep
from rlkernels.models.api import (
    Work,
    can_be_divided,
    depends_on_tokens_alone,
    measure_head,
    reason_against_packing,
    reason_against_sharing,
    score_batch,
    score_outputs,
)
from rlkernels.objectives import DPPO, PPO, Objective
from rlkernels.ops.tokens.drift_accumulator import DriftAccumulator
from rlkernels.recording.recorder import RunRecorder

LossFunction = Callable[..., tuple[Tensor, dict[str, Any]]]

EPOCH = "rlkernels_epoch"
_KEEPS_VERLS_LAYOUT = "rlkernels_keeps_verls_layout"


class FusedEngine(FSDPEngineWithLMHead):
    def __init__(
        self,
        model_config: Any,
        engine_config: Any,
        *args: Any,
        record_dir: str | os.PathLike[str] | None,
        score_all: bool,
        **configs: Any,
    ) -> None:
        _refuse_settings(model_config, engine_config)
        super().__init__(model_config, engine_config, *args, **configs)
        self._score_all = score_all
        self._work = Counter[str]()
        self._drift = DriftAccumulator()
        self._recorded: dict[str, Any] = {}
        self._recorder = None
        if record_dir is not None and not engine_config.forward_only and self.is_mp_src_rank_with_outputs():
            rank, world_size = self.get_data_parallel_rank(), self.get_data_parallel_size()
            self._recorder = RunRecorder(record_dir, rank=rank, world_size=world_size)

    def _build_module(self) -> Any:
        with _patches.noting_own_forwards():
            return super()._build_module()

    def forward_backward_batch(self, data: Any, loss_function: LossFunction | None, forward_only: bool = False) -> Any:
        loss, data = ActorLoss(loss_function), data.copy()
        if get_non_tensor_data(data, "calculate_sum_pi_squared", False):
            raise ValueError("rlkernels' engine does not cover actor.calculate_sum_pi_squared, which reads the logits")
        if _batches.distils_top_k(data) and loss.distillation is None:
            raise ValueError("rlkernels' engine covers top-K distillation only under verl's distillation_ppo_loss")
        if loss.is_anchored_on_sampler and "rollout_log_probs" in data:
            data["old_log_probs"] = data["rollout_log_probs"]  # verl's trainers have done so; another loop may not have
        outputs = self._run(data, loss, forward_only)
        self._work["tokens_given"] += int(_batches.lengths(data).sum())

        # verl would average a statistic over mini-batches, so only the last one of a step reports, for all of them.
        if forward_only or get_non_tensor_data(data, "update_lr_scheduler", True):
            totals = self._over_ranks([self._work.pop(name, 0) for name in Work._fields], dist.ReduceOp.SUM)
            outputs["metrics"] |= {f"work/{name}": [total] for name, total in zip(Work._fields, totals, strict=True)}
            if _updates_a_policy(data, forward_only):
                stats = self._drift.compute(self.get_data_parallel_group()).to_dict(drop_none=True)
                outputs["metrics"] |= {f"drift/{name}": [value] for name, value in stats.items()}
                self._drift.reset()
        return outputs

    def optimizer_step(self) -> float:
        grad_norm = super().optimizer_step()
        # verl saves the scheduler's attributes in its checkpoints, so a resumed run goes on counting.
        self.lr_scheduler.rlkernels_updates = update = getattr(self.lr_scheduler, "rlkernels_updates", 0) + 1
        if self._recorder is not None:
            self._recorder.finish_update(update, **self._recorded)
        return grad_norm

    def _run(self, data: Any, loss: ActorLoss, forward_only: bool) -> Any:
        """As one plan if it can be, or else by verl's loop over `forward_step`. All ranks choose the same."""
        own = [_batches.has_further_inputs(data), int(_batches.lengths(data).max())]
        has_further_inputs, longest = self._over_ranks(own, dist.ReduceOp.MAX)
        if self._needs_verls_row(data):
            return self._run_micro_batches(data, loss, forward_only, keeps_verls_layout=True)
        # The teacher's top K of a whole mini-batch would take gigabytes.
        inputs = None if _batches.distils_top_k(data) else self._mini_batch_inputs(data) if has_further_inputs else {}
        may_be_cut = forward_only or loss.is_sum_over_rollouts
        is_rewritten = bool(_patches.rewritten_classes(self.module))
        if inputs is not None and may_be_cut:
            with _patches.with_own_forwards(self.module):
                if not is_rewritten or self._prefers_own_forwards():
                    outputs = self._run_in_one_pass(data, inputs, loss, forward_only)
                    if is_rewritten and not forward_only:
                        self._give_idle_weights_zeros()
                    return outputs
        if is_rewritten:
            return self._run_micro_batches(data, loss, forward_only, keeps_verls_layout=True)

        with self._autocast():
            in_hosts_row = bool(has_further_inputs)
            is_packable = reason_against_packing(self.module, _device(), longest, in_hosts_row) is None
            # verl cuts its micro-batches for a row without padding.
            outgrows_micro_batch = _batches.removes_padding(data) and not is_packable
            can_share = is_packable and reason_against_sharing(self.module, _device()) is None
            can_run_twice = depends_on_tokens_alone(self.module, _device())
        if inputs is not None and can_run_twice and (outgrows_micro_batch or can_share):
            step = self._plan(data, inputs, None)
            if outgrows_micro_batch or step.repays_two_passes():
                return self._run_in_two_passes(step, loss)
        if outgrows_micro_batch and _batches.is_dynamic(data):
            if not may_be_cut:
                raise ValueError(
                    "this model needs padding, which would exceed ppo_max_token_len_per_gpu, and this loss depends on "
                    "which rollouts share a micro-batch; turn off use_dynamic_bsz"
                )
            assign_non_tensor(data, use_dynamic_bsz=False, micro_batch_size_per_gpu=1)
        takes_row = in_hosts_row and _batches.removes_padding(data) and is_packable
        return self._run_micro_batches(data, loss, forward_only, keeps_verls_layout=takes_row)

    def _further_inputs(self, data: Any) -> dict[str, Any]:
        """In the layout of `Sequences`. Pixels stay where they are, and FSDP moves those of each call."""
        inputs, _ = self.prepare_model_inputs(assign_non_tensor(data.copy(), use_remove_padding=False))
        return {
            name: value.to(_device()) if isinstance(value, Tensor) and "pixel" not in name else value
            for name, value in inputs.items()
            if name not in ("input_ids", "attention_mask", "images_seqlens")  # verl counts FLOPs by the last
        }

    def _mini_batch_inputs(self, data: Any) -> dict[str, Any] | None:
        """None if any rank cannot tell each rollout's part of them."""
        inputs = self._further_inputs(data) if _batches.has_like_images(data) else None
        own = Sequences.of(data, _device())
        is_divisible = inputs is not None and can_be_divided(self.module, own.input_ids, own.real, inputs)
        return inputs if self._over_ranks([int(is_divisible)], dist.ReduceOp.MIN)[0] else None

    def _prefers_own_forwards(self) -> bool:
        """To verl's rewrites, which save the padding, but keep a row's sequences apart only under FlashAttention."""
        if _patches.rewritten_classes(self.module):
            return False
        has_flash = "flash" in self.module.config.get_text_config()._attn_implementation
        with self._autocast():
            return not has_flash or reason_against_sharing(self.module, _device()) is None

    def _give_idle_weights_zeros(self) -> None:
        """As verl's rewrites do for a vision tower that sees no image, so that its momentum and its decay go on."""
        for group in self.optimizer.param_groups:
            for weight in group["params"]:
                if weight.requires_grad and weight.grad is None:
                    weight.grad = torch.zeros_like(weight)

    def _needs_verls_row(self, data: Any) -> bool:
        if not (_batches.removes_padding(data) and (self.use_ulysses_sp or self.pad_to_length)):
            return False
        if _patches.rewritten_classes(self.module):
            return True
        with self._autocast(), _without_ulysses():
            reason = reason_against_packing(self.module, _device())
        if reason is not None:
            setting = "ulysses_sequence_parallel_size" if self.use_ulysses_sp else "pad_to_length"
            model_type = self.model_config.hf_config.model_type
            raise ValueError(
                f"{setting} needs several sequences in one row, where {model_type} would not give each its own "
                f"result: {reason}. Turn {setting} off"
            )
        return True

    def _plan(self, data: Any, inputs: dict[str, Any], needs_gradient: Tensor | None) -> WholeStep:
        (n_tokens,) = self._over_ranks([int(data["loss_mask"].sum())], dist.ReduceOp.SUM)
        assign_non_tensor(data, batch_num_tokens=n_tokens, dp_size=self.get_data_parallel_size())
        group = self.get_data_parallel_group()
        return WholeStep(self.module, data, inputs, needs_gradient, group, _device(), self._count)

    def _run_in_one_pass(self, data: Any, inputs: dict[str, Any], loss: ActorLoss, forward_only: bool) -> Any:
        needs_gradient = None if forward_only else loss.needs_gradient(data, _device())
        kept = None if self._score_all else needs_gradient
        if kept is not None:
            if get_non_tensor_data(data, "calculate_entropy", False):
                raise ValueError("actor.calculate_entropy needs every rollout, and score_all=False leaves some out")
            if kept.any():  # verl's metrics need a live token on each rank
                data["response_mask"] = _batches.only_rows(data["response_mask"], kept)
        with torch.set_grad_enabled(not forward_only), self._autocast():
            step = self._plan(data, inputs, needs_gradient)
            if forward_only:
                scores = step.scores()
            else:
                scores = step.backward_of_loss(loss.function, self._backward, self._accumulating)

        def report(micro_batch: Any, output: Scores) -> dict[str, Any]:
            return self._loss(micro_batch, output, loss, forward_only)[1]

        return step.evaluate(scores, report, at_once=kept is not None)

    def _run_in_two_passes(self, step: WholeStep, loss: ActorLoss) -> Any:
        """The first gives the loss verl's own micro-batches, and the second takes its gradient through the model."""

        def differentiate(micro_batch: Any, output: Scores) -> dict[str, Any]:
            value, report = self._loss(micro_batch, output, loss, forward_only=False)
            self._backward(value)
            return report

        with self._autocast():
            scores = step.scores()
        for values in scores.values():
            values.requires_grad_().grad = torch.zeros_like(values)
        outputs = step.evaluate(scores, differentiate)
        with self._autocast():
            step.backward_from({name: values.grad for name, values in scores.items()}, self._accumulating)
        return outputs

    def _run_micro_batches(self, data: Any, loss: ActorLoss, forward_only: bool, keeps_verls_layout: bool) -> Any:
        if _patches.rewritten_classes(self.module):  # some of which take no plain sample
            with self._autocast(), _without_ulysses(), _patches.with_own_forwards(self.module):
                measure_head(self.module, _device())
        assign_non_tensor(data, **{_KEEPS_VERLS_LAYOUT: keeps_verls_layout})
        return super().forward_backward_batch(data, loss.function, forward_only)

    def forward_step(
        self, micro_batch: Any, loss_function: LossFunction | None, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        loss, micro_batch = ActorLoss(loss_function), micro_batch.to(_device())
        sequences = Sequences.of(micro_batch, _device())
        with self._autocast():
            if get_non_tensor_data(micro_batch, _KEEPS_VERLS_LAYOUT, True):
                output = self._score_in_verls_layout(micro_batch, sequences)
            else:
                needs_gradient = None if forward_only else loss.needs_gradient(micro_batch, _device())
                output = self._score_in_our_layout(micro_batch, sequences, needs_gradient)
        if sequences.teacher_ids is not None:
            output |= top_k_divergence(output.pop("extra_logprobs"), micro_batch, loss.distillation)
        return self._loss(micro_batch, output, loss, forward_only)

    def _score_in_our_layout(self, data: Any, sequences: Sequences, needs_gradient: Tensor | None) -> Scores:
        input_ids, real, scored, temperature, entropy, teacher_ids = sequences
        inputs = self._further_inputs(data) if _batches.has_further_inputs(data) else {}
        options: dict[str, Any] = {"temperature": temperature, "entropy": entropy, "extra_ids": teacher_ids}
        scores, _, work = score_batch(
            self.module, input_ids, real, scored, inputs, needs_gradient=needs_gradient, **options
        )
        self._count(work)
        return _batches.model_output(_batches.by_name(scores), real)

    def _score_in_verls_layout(self, data: Any, sequences: Sequences) -> Scores:
        input_ids, real, scored, temperature, entropy, teacher_ids = sequences
        inputs, layout = self.prepare_model_inputs(data)
        is_row = _batches.removes_padding(data)

        def as_targets(ids: Tensor) -> Tensor:
            """What each of the model's positions predicts."""
            if not is_row:
                return ids.roll(-1, 1)
            padding = ids.new_full((layout["pad_size"], *ids.shape[2:]), IGNORED_ID)
            row = torch.cat([ids.roll(-1, 1)[real], padding])[None]
            return ulysses.slice_input_tensor(row, dim=1, padding=False) if self.use_ulysses_sp else row

        def of_real_tokens(values: Tensor) -> Tensor:
            return self._gather_and_unpad_packed(values[0], layout["pad_size"]) if is_row else values[real]

        if is_row and isinstance(temperature, Tensor):
            temperature = layout["temperature_rmpad"].clamp(min=_batches.LEAST_TEMPERATURE)[None]
        targets = as_targets(input_ids.where(scored, IGNORED_ID))
        extra_ids = None if teacher_ids is None else as_targets(teacher_ids)
        scores = score_outputs(
            self.module, inputs, targets, temperature=temperature, entropy=entropy, extra_ids=extra_ids
        )
        n_tokens = int(real.sum()) + layout["pad_size"] if is_row else real.numel()
        self._count(Work(0, n_tokens, n_tokens * torch.is_grad_enabled(), 1))
        return {name: _batches.nested(of_real_tokens(each), real) for name, each in _batches.by_name(scores).items()}

    def _loss(
        self, micro_batch: Any, output: Scores, loss: ActorLoss, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        """The loss of one of verl's micro-batches, and what verl reports of it."""
        value, metrics = torch.ones(()), dict[str, Any]()
        if loss.function is not None:
            with self._autocast():
                value, metrics = loss.function(
                    model_output=output, data=micro_batch, dp_group=self.get_data_parallel_group()
                )
        output = {name: values.detach() for name, values in output.items()}
        if _updates_a_policy(micro_batch, forward_only):
            self._add_drift(no_padding_2_padding(output["log_probs"], micro_batch), micro_batch, loss.objective)
        return value, {"model_output": output, "loss": value.item(), "metrics": metrics}

    def _add_drift(self, logprobs: Tensor, data: Any, objective: Objective | None) -> None:
        tokens = logprobs, padded(data["old_log_probs"]), padded(data["advantages"]), padded(data["response_mask"]) != 0
        dppo = objective if isinstance(objective, DPPO) else DPPO()
        ppo = objective if isinstance(objective, PPO) else PPO()
        self._drift.update(*tokens, dppo=dppo, ppo=ppo)
        if self._recorder is not None:
            self._recorder.add(*tokens)
            self._recorded = {"epoch": get_non_tensor_data(data, EPOCH, 1), "dppo": dppo, "ppo": ppo}

    def _count(self, work: Work) -> None:
        """A batch may be run twice, so its own tokens are counted where it is given."""
        self._work.update(work._replace(tokens_given=0)._asdict())

    def _over_ranks(self, own: Sequence[int], op: Any) -> list[int]:
        values = torch.tensor(own, device=_device())
        dist.all_reduce(values, op, self.get_data_parallel_group())
        return values.tolist()

    def _autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(get_device_name(), self._autocast_dtype, enabled=self._autocast_dtype != torch.float32)

    def _accumulating(self) -> AbstractContextManager[Any]:
        return self._gradient_sync_context(is_last_micro_batch=False)

    def _backward(self, loss: Tensor) -> None:
        (loss if self.scaler is None else self.scaler.scale(loss)).backward()


@contextmanager
def _without_ulysses() -> Iterator[None]:
    """Around a trial, which attention would take for this rank's slice of one longer row."""
    group = ulysses.get_ulysses_sequence_parallel_group()
    ulysses.set_ulysses_sequence_parallel_group(None)
    try:
        yield
    finally:
        ulysses.set_ulysses_sequence_parallel_group(group)


def _refuse_settings(model_config: Any, engine_config: Any) -> None:
    refused = {
        "model.use_fused_kernels, which is verl's own head": model_config.use_fused_kernels,
        "model.enable_activation_offload, which expects one forward a backward": model_config.enable_activation_offload,
        "qat.enable, whose observers would see other tokens": engine_config.qat.enable,
    }
    for setting, is_set in refused.items():
        if is_set:
            raise ValueError(f"rlkernels' engine does not cover {setting}; set it to false")


def _updates_a_policy(data: Any, forward_only: bool) -> bool:
    return not forward_only and all(key in data for key in ("prompts", "old_log_probs", "advantages", "response_mask"))


def _device() -> torch.device:
    return torch.device(get_device_id())
