"""verl's batches as the models take them, and the models' scores as verl's losses take them."""

import random
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from verl.utils import tensordict_utils
from verl.utils.tensordict_utils import get_non_tensor_data

from rlkernels.results import TokenScores

Scores = dict[str, Tensor]  # under verl's names

# What verl's own losses read, besides the scores and the mask.
_OF_RESPONSES = ("old_log_probs", "advantages", "rollout_is_weights", "ref_log_prob")
_OF_TEACHER = "teacher_logprobs"
LEAST_TEMPERATURE = 1e-8  # verl's


class Sequences(NamedTuple):
    """A mini-batch or a micro-batch, padded on the right. Position t is about token t."""

    input_ids: Tensor
    real: Tensor
    scored: Tensor
    temperature: float | Tensor  # one for the batch, or `[B, 1]`
    entropy: bool
    teacher_ids: Tensor | None  # `[B, T, K]`, under top-K distillation

    @classmethod
    def of(cls, data: Any, device: torch.device) -> "Sequences":
        """The live tokens of the responses are scored, or, without responses, every token that follows another."""
        input_ids = padded(data["input_ids"]).to(device)
        real = torch.arange(input_ids.shape[1], device=device) < lengths(data).to(device)[:, None]
        if "response_mask" in data and "prompts" in data:
            scored = _among_tokens(data, "response_mask", input_ids) != 0
        else:
            scored = real & (real.cumsum(1) > 1)
        temperature = data["temperature"]
        if isinstance(temperature, Tensor):
            temperature = temperature.to(device, torch.float32).clamp(min=LEAST_TEMPERATURE)[:, None]
        else:
            temperature = max(float(temperature), LEAST_TEMPERATURE)
        entropy = bool(get_non_tensor_data(data, "calculate_entropy", False))
        teacher_ids = padded(data["teacher_ids"]).to(device).roll(1, 1) if distils_top_k(data) else None
        return cls(input_ids, real, scored, temperature, entropy, teacher_ids)


class GroupSampler:
    """A shuffle that keeps the rollouts of a prompt together. All ranks draw the same order of the groups.

    verl spreads a group over the ranks, so its parts then meet in one mini-batch, unless they lie near its ends.
    """

    def __init__(self, uids: list[Any], seed: int | None) -> None:
        by_rank: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(by_rank, (uids, random.getrandbits(63) if seed is None else seed))
        # By their places, since a uid itself is random, and a seed must give the same order in every run.
        self._groups = list(dict.fromkeys(uid for of_rank, _ in by_rank for uid in of_rank))
        self._uids, self._random = uids, random.Random(by_rank[0][1])

    def __iter__(self) -> Iterator[int]:
        self._random.shuffle(self._groups)
        places = {uid: place for place, uid in enumerate(self._groups)}
        rows = self._random.sample(range(len(self._uids)), len(self._uids))
        return iter(sorted(rows, key=lambda row: places[self._uids[row]]))


def lengths(data: Any) -> Tensor:
    return data["input_ids"].offsets().diff()


def padded(values: Any) -> Tensor:
    """verl's v1 trainer sends nested tensors where the legacy one sends padded ones."""
    if not values.is_nested:
        return values
    sizes = values.offsets().diff()
    return values.to_padded_tensor(0, (len(sizes), int(sizes.max()), *values.shape[2:]))


def only_rows(mask: Any, kept: Tensor) -> Tensor:
    """`mask` with 0 in the other rows."""
    kept = kept.to(mask.device)
    if not mask.is_nested:
        return mask * kept[:, None]
    rows = [row * is_kept for row, is_kept in zip(mask.unbind(), kept, strict=True)]
    return torch.nested.as_nested_tensor(rows, layout=torch.jagged)


def removes_padding(data: Any) -> bool:
    return bool(get_non_tensor_data(data, "use_remove_padding", True))


def is_dynamic(data: Any) -> bool:
    return bool(get_non_tensor_data(data, "use_dynamic_bsz", True))


def distils_top_k(data: Any) -> bool:
    return bool(get_non_tensor_data(data, "distillation_use_topk", False))


def has_further_inputs(data: Any) -> bool:
    """Whether verl hands the model anything that the tokens do not imply, such as images."""
    positions, offsets = data["position_ids"].values(), data["input_ids"].offsets()
    if any(tensordict_utils.get(data, "multi_modal_inputs", [])):
        return True
    counted = torch.arange(int(offsets[-1]), device=offsets.device) - offsets[:-1].repeat_interleave(offsets.diff())
    # Multimodal positions have several axes, on each of which text is counted.
    return positions.shape[-1] != len(counted) or bool((positions != counted).any())


def has_like_images(data: Any) -> bool:
    """Whether verl can join those of all the rollouts. A small micro-batch may work where it cannot."""
    given = [each for each in tensordict_utils.get(data, "multi_modal_inputs", []) if each]
    kinds = {
        (name, getattr(value, "shape", ())[1:]) for each in given for name, value in each.items() if value is not None
    }
    return len(kinds) == len(dict(kinds))


def _among_tokens(data: Any, name: str, input_ids: Tensor) -> Tensor:
    """A field of the responses in the layout of `input_ids`. It is 0 outside the live tokens."""
    prompts = data["prompts"]
    starts = prompts.offsets().diff() if prompts.is_nested else data["attention_mask"][:, : prompts.shape[1]].sum(1)
    rows, columns = padded(data["response_mask"]).nonzero(as_tuple=True)
    values = padded(data[name])[rows, columns]
    return values.new_zeros(input_ids.shape).index_put_((rows, starts[rows] + columns), values).to(input_ids.device)


def loss_inputs(data: Any, input_ids: Tensor) -> dict[str, Tensor]:
    """What verl's own losses read of each token, in the layout of `input_ids`."""
    inputs = {name: _among_tokens(data, name, input_ids) for name in ("response_mask", *_OF_RESPONSES) if name in data}
    if _OF_TEACHER in data:
        inputs[_OF_TEACHER] = padded(data[_OF_TEACHER]).to(input_ids.device)
    return inputs


def micro_batch_of(input_ids: Tensor, real: Tensor, inputs: dict[str, Tensor], mini_batch: Any) -> Any:
    """A batch for verl's losses, from rows of `loss_inputs`. All tokens but the first pass for the response."""
    fields = {"prompts": input_ids[:, :1], "responses": input_ids[:, 1:], "attention_mask": real.long()}
    for name, values in inputs.items():
        fields[name] = nested(values[real], real) if name == _OF_TEACHER else values[:, 1:]
    counts = {name: mini_batch[name] for name in ("dp_size", "batch_num_tokens", "global_batch_size")}
    return tensordict_utils.get_tensordict(fields, counts)


def by_name(scores: TokenScores) -> Scores:
    named = zip(("log_probs", "entropy", "extra_logprobs"), scores, strict=True)
    return {name: values for name, values in named if values is not None}


def model_output(scores: Scores, real: Tensor) -> Scores:
    """As verl's engine gives it: nested like `input_ids`, with position t about token t + 1."""
    return {name: nested(values[real].roll(-1, 0), real) for name, values in scores.items()}


def nested(values: Tensor, real: Tensor) -> Tensor:
    """From one entry for each real token."""
    return torch.nested.nested_tensor_from_jagged(values, torch.nn.functional.pad(real.sum(1).cumsum(0), (1, 0)))
