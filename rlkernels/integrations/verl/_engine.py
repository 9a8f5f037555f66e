"""verl's FSDP engine, with our scoring, the drift statistics and the recording."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from verl.utils import ulysses
from verl.utils.device import get_device_id, get_device_name
from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data
from verl.workers.engine.fsdp import FSDPEngineWithLMHead
from verl.workers.utils.losses import ppo_loss
from verl.workers.utils.padding import no_padding_2_padding

from rlkernels.integrations.verl._losses import Config, Loss, counterpart
from rlkernels.models.api import needs_backward, reason_against_packing, score_batch, score_outputs
from rlkernels.objectives import DPPO, PPO, KLPenalty, Objective
from rlkernels.ops.tokens.drift_accumulator import DriftAccumulator
from rlkernels.recording.recorder import RunRecorder
from rlkernels.results import TokenScores

LossFunction = Callable[..., tuple[Tensor, dict[str, Any]]]

EPOCH = "rlkernels_epoch"
# verl rewrites the forward of these, around a row, positions and sequence boundaries that it prepares itself.
REWRITTEN_FAMILIES = frozenset(
    ("glm4v", "kimi_vl", "qwen2_vl", "qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe")
)
_NEEDS_LOGITS = {
    "calculate_sum_pi_squared": "actor.calculate_sum_pi_squared",
    "distillation_use_topk": "top-K distillation",
}
_LEAST_TEMPERATURE = 1e-8  # verl's
_NOT_SCORED = -100


class _Sequences(NamedTuple):
    """A mini-batch or a micro-batch of verl's, padded on the right as the models take it."""

    input_ids: Tensor
    real: Tensor
    scored: Tensor
    temperature: float | Tensor  # one for the batch, or `[B, 1]`
    entropy: bool


class _Update(NamedTuple):
    """What the loss of a policy's update reads. The tensors cover the responses alone."""

    old_logprobs: Tensor
    advantages: Tensor
    mask: Tensor
    objective: Objective | None  # None under a loss that is not known
    needs_gradient: Tensor | None


class FusedEngine(FSDPEngineWithLMHead):
    def __init__(
        self,
        model_config: Any,
        engine_config: Any,
        *args: Any,
        record_dir: str | os.PathLike[str] | None,
        **configs: Any,
    ) -> None:
        _refuse_settings(model_config, engine_config)
        super().__init__(model_config, engine_config, *args, **configs)
        self._drift = DriftAccumulator()
        self._recorded: dict[str, Any] = {}
        self._recorder = None
        if record_dir is not None and not engine_config.forward_only and self.is_mp_src_rank_with_outputs():
            rank, world_size = self.get_data_parallel_rank(), self.get_data_parallel_size()
            self._recorder = RunRecorder(record_dir, rank=rank, world_size=world_size)

    def forward_backward_batch(self, data: Any, loss_function: LossFunction | None, forward_only: bool = False) -> Any:
        for key, feature in _NEEDS_LOGITS.items():
            if get_non_tensor_data(data, key, False):
                raise ValueError(f"rlkernels' engine does not cover {feature}, which reads the whole logits")
        loss, _ = _known_loss(loss_function)
        if loss is not None and loss.anchored_on_sampler and "rollout_log_probs" in data:
            data["old_log_probs"] = data["rollout_log_probs"]  # verl's trainers have done so; another loop may not have
        outputs = super().forward_backward_batch(data, loss_function, forward_only)
        # verl would average a statistic over mini-batches, so only the last one of a step reports, for all of them.
        if _updates_a_policy(data, forward_only) and get_non_tensor_data(data, "update_lr_scheduler", True):
            stats = self._drift.compute(self.get_data_parallel_group()).to_dict(drop_none=True)
            outputs["metrics"] |= {f"drift/{name}": [value] for name, value in stats.items()}
            self._drift.reset()
        return outputs

    def forward_step(
        self, micro_batch: Any, loss_function: LossFunction | None, forward_only: bool
    ) -> tuple[Tensor, dict[str, Any]]:
        micro_batch = micro_batch.to(get_device_id())
        update = _read_update(micro_batch, loss_function) if _updates_a_policy(micro_batch, forward_only) else None
        dtype = self._autocast_dtype
        with torch.autocast(get_device_name(), dtype, enabled=dtype != torch.float32):
            output = self._model_output(micro_batch, None if update is None else update.needs_gradient)
            if loss_function is None:
                loss, metrics = torch.ones(()), dict[str, Any]()
            else:
                loss, metrics = loss_function(
                    model_output=output, data=micro_batch, dp_group=self.get_data_parallel_group()
                )
        output = {name: values.detach() for name, values in output.items()}
        if update is not None:
            logprobs = no_padding_2_padding(output["log_probs"], micro_batch)
            self._add_drift(logprobs, update, get_non_tensor_data(micro_batch, EPOCH, 1))
        return loss, {"model_output": output, "loss": loss.item(), "metrics": metrics}

    def optimizer_step(self) -> float:
        grad_norm = super().optimizer_step()
        # verl saves the scheduler's attributes in its checkpoints, so a resumed run goes on counting.
        self.lr_scheduler.rlkernels_updates = update = getattr(self.lr_scheduler, "rlkernels_updates", 0) + 1
        if self._recorder is not None:
            self._recorder.finish_update(update, **self._recorded)
        return grad_norm

    def _add_drift(self, logprobs: Tensor, update: _Update, epoch: int) -> None:
        tokens = logprobs, update.old_logprobs, update.advantages, update.mask
        dppo = update.objective if isinstance(update.objective, DPPO) else DPPO()
        ppo = update.objective if isinstance(update.objective, PPO) else PPO()
        self._drift.update(*tokens, dppo=dppo, ppo=ppo)
        if self._recorder is not None:
            self._recorder.add(*tokens)
            self._recorded = {"epoch": epoch, "dppo": dppo, "ppo": ppo}

    def _model_output(self, data: Any, needs_gradient: Tensor | None) -> dict[str, Tensor]:
        """As verl's engine gives it: nested like `input_ids`, with position t about token t + 1."""
        sequences = _read_sequences(data)
        if self._keeps_verls_layout(_removes_padding(data), sequences.input_ids.device):
            rows = self._score_in_verls_layout(data, sequences)
        else:
            rows = self._score_in_our_layout(data, sequences, needs_gradient)
        offsets = data["input_ids"].offsets()
        return {name: torch.nested.nested_tensor_from_jagged(values, offsets) for name, values in rows.items()}

    def _keeps_verls_layout(self, removes_padding: bool, device: torch.device) -> bool:
        """The ranks must make the same calls, so this depends on the model and the settings, never on the rollouts."""
        config = self.model_config.hf_config
        if config.model_type in REWRITTEN_FAMILIES:
            return True
        needs_row = self.use_ulysses_sp or self.pad_to_length
        # With images our layout is a padded batch, which could outgrow the budget of tokens that verl's row keeps to.
        prefers_row = config.get_text_config() is not config
        if not (removes_padding and (needs_row or prefers_row)):
            return False
        reason = self._reason_against_packing(device)
        if reason is not None and needs_row:
            setting = "ulysses_sequence_parallel_size" if self.use_ulysses_sp else "pad_to_length"
            raise ValueError(
                f"{setting} needs several sequences in one row, where {config.model_type} would not give each its own "
                f"result: {reason}. Turn {setting} off"
            )
        return reason is None

    def _reason_against_packing(self, device: torch.device) -> str | None:
        """Under Ulysses, attention would take each rank's trial for a slice of one longer row."""
        group = ulysses.get_ulysses_sequence_parallel_group()
        ulysses.set_ulysses_sequence_parallel_group(None)
        try:
            return reason_against_packing(self.module, device)
        finally:
            ulysses.set_ulysses_sequence_parallel_group(group)

    def _score_in_our_layout(
        self, data: Any, sequences: _Sequences, needs_gradient: Tensor | None
    ) -> dict[str, Tensor]:
        input_ids, real, scored, temperature, entropy = sequences
        options: dict[str, Any] = {"temperature": temperature, "entropy": entropy, "needs_gradient": needs_gradient}
        scores, *_ = score_batch(self.module, input_ids, real, scored, self._further_inputs(data, real), **options)
        return {name: values[real].roll(-1) for name, values in _by_name(scores).items()}

    def _further_inputs(self, data: Any, real: Tensor) -> dict[str, Any]:
        """All that verl would hand the model with a padded batch and that the tokens do not imply."""
        data = data.copy()
        assign_non_tensor(data, use_remove_padding=False)
        inputs, _ = self.prepare_model_inputs(data)
        del inputs["input_ids"], inputs["attention_mask"]
        if torch.equal(inputs["position_ids"].long(), (real.cumsum(1) - 1) * real):
            del inputs["position_ids"]
        return inputs

    def _score_in_verls_layout(self, data: Any, sequences: _Sequences) -> dict[str, Tensor]:
        input_ids, real, scored, temperature, entropy = sequences
        inputs, layout = self.prepare_model_inputs(data)
        targets = input_ids.where(scored, _NOT_SCORED).roll(-1, 1)
        if not _removes_padding(data):
            scores = score_outputs(self.module, inputs, targets, temperature=temperature, entropy=entropy)
            return {name: values[real] for name, values in _by_name(scores).items()}

        pad_size = layout["pad_size"]
        targets = torch.nn.functional.pad(targets[real], (0, pad_size), value=_NOT_SCORED)[None]
        if self.use_ulysses_sp:
            targets = ulysses.slice_input_tensor(targets, dim=1, padding=False)
        if isinstance(temperature, Tensor):
            temperature = layout["temperature_rmpad"].clamp(min=_LEAST_TEMPERATURE)[None]
        scores = score_outputs(self.module, inputs, targets, temperature=temperature, entropy=entropy)
        return {name: self._gather_and_unpad_packed(row[0], pad_size) for name, row in _by_name(scores).items()}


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


def _removes_padding(data: Any) -> bool:
    return bool(get_non_tensor_data(data, "use_remove_padding", True))


def _known_loss(loss_function: Any) -> tuple[Loss | None, Config]:
    """The policy loss in verl's `ppo_loss`, if it is ours or has a counterpart of ours, and the actor's config."""
    config = loss_function.keywords.get("config") if getattr(loss_function, "func", None) is ppo_loss else None
    return None if config is None else counterpart(config.policy_loss.loss_mode), config


def _read_update(data: Any, loss_function: LossFunction | None) -> _Update:
    old_logprobs, advantages = _padded(data["old_log_probs"]), _padded(data["advantages"])
    mask = _padded(data["response_mask"]) != 0
    loss, config = _known_loss(loss_function)
    if loss is None:
        return _Update(old_logprobs, advantages, mask, None, None)
    objective = loss.objective(config)
    kl_penalty = KLPenalty(abs(config.kl_loss_coef)) if config.use_kl_loss else None  # verl computes the term itself
    needed = needs_backward(objective, advantages, mask, kl_penalty=kl_penalty, entropy_coef=config.entropy_coeff)
    return _Update(old_logprobs, advantages, mask, objective, needed)


def _read_sequences(data: Any) -> _Sequences:
    input_ids, lengths = _padded(data["input_ids"]), data["input_ids"].offsets().diff()
    real = torch.arange(input_ids.shape[1], device=input_ids.device) < lengths[:, None]
    temperature = data["temperature"]
    if isinstance(temperature, Tensor):
        temperature = temperature.float().clamp(min=_LEAST_TEMPERATURE)[:, None]
    else:
        temperature = max(float(temperature), _LEAST_TEMPERATURE)
    entropy = bool(get_non_tensor_data(data, "calculate_entropy", False))
    return _Sequences(input_ids, real, _scored(data, real), temperature, entropy)


def _scored(data: Any, real: Tensor) -> Tensor:
    """The live tokens of the responses, or, in a batch that has no responses, every token that follows another."""
    if "response_mask" not in data or "prompts" not in data:
        return real & (real.cumsum(1) > 1)
    prompts = data["prompts"]
    starts = prompts.offsets().diff() if prompts.is_nested else data["attention_mask"][:, : prompts.shape[1]].sum(1)
    rows, columns = _padded(data["response_mask"]).nonzero(as_tuple=True)
    return torch.zeros_like(real).index_put_((rows, starts[rows] + columns), real.new_ones(()))


def _padded(values: Any) -> Tensor:
    """verl's v1 trainer sends nested tensors where the legacy one sends padded ones."""
    if not values.is_nested:
        return values
    lengths = values.offsets().diff()
    return values.to_padded_tensor(0, (len(lengths), int(lengths.max())))


def _by_name(scores: TokenScores) -> dict[str, Tensor]:
    return {"log_probs": scores.logprobs} | ({} if scores.entropy is None else {"entropy": scores.entropy})
