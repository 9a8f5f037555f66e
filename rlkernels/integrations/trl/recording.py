"""`record_dir`: hands a run's updates and rollouts to `RunRecorder`."""

from itertools import groupby
from typing import Any

from torch import Tensor
from transformers import TrainerCallback
from trl.trainer.utils import redact_secrets

from rlkernels.objectives import DPPO, PPO
from rlkernels.recording.recorder import RunRecorder


class Recording(TrainerCallback):
    """An update is an optimiser step, and its epoch is the pass over the same rollouts, from 1 to `num_iterations`.

    Each rollout is written once, under the number of the first update that it feeds. Its record holds the model's last
    turn with its special tokens, the text that the reward functions saw, and the weighted sum of the rewards. TRL's
    redaction of credentials applies. Each rank writes its own files, and evaluation is not recorded.
    """

    def __init__(self, directory: str, rank: int, world_size: int) -> None:
        self._open = lambda: RunRecorder(directory, rank=rank, world_size=world_size)
        self._recorder = self._open()  # a folder that cannot be used fails here, before any training
        self._episodes: dict[str, Any] = {}
        self._update: dict[str, Any] = {}

    def on_train_begin(self, *_: Any, **__: Any) -> None:
        self._recorder, self._update = self._open(), {}

    def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
        self._recorder.finish_update(state.global_step, **self._update)
        self._update = {}

    def note_epoch(self, epoch: int) -> None:
        """An update takes that of its first micro-batch."""
        self._update.setdefault("epoch", epoch)

    def add_micro_batch(self, *tokens: Tensor, dppo: DPPO, ppo: PPO, **more: Any) -> None:
        self._update = {"epoch": 1, "dppo": dppo, "ppo": ppo} | self._update
        self._recorder.add(*tokens, **more)

    def add_rollouts(
        self, tokenizer: Any, token_ids: list[list[int]], tool_mask: list[list[int]] | None, completions: list[Any]
    ) -> None:
        turns = [_turns(ids, None if tool_mask is None else tool_mask[row]) for row, ids in enumerate(token_ids)]
        raw = [tokenizer.decode(own[-1] if own else [], skip_special_tokens=False) for own in turns]
        self._episodes = {
            "completions": redact_secrets(raw),
            "parsed": redact_secrets([_final_text(completion) for completion in completions]),
            "n_tokens": [sum(map(len, own)) for own in turns],
            "n_steps": [len(own) for own in turns],
        }

    def add_rewards(self, step: int, rewards: Tensor) -> None:
        self._recorder.record_episodes(step, rewards=rewards, **self._episodes)


def total_rewards(by_function: Tensor, weights: Tensor) -> Tensor:
    """`by_function` is `[rollouts, functions]`, with NaN where a function gave no reward. NaN if none gave one."""
    by_function = by_function.cpu()
    return (by_function * weights.cpu()).nansum(1).masked_fill(by_function.isnan().all(1), float("nan"))


def _turns(token_ids: list[int], is_own: list[int] | None) -> list[list[int]]:
    """The runs of tokens that the model wrote, between those of tools and environments."""
    if is_own is None:
        return [token_ids]
    runs = groupby(zip(token_ids, is_own, strict=True), key=lambda pair: pair[1])
    return [[token for token, _ in run] for own, run in runs if own]


def _final_text(completion: str | list[dict[str, Any]]) -> str:
    if isinstance(completion, str):
        return completion
    replies = [message.get("content") for message in completion if message.get("role", "assistant") == "assistant"]
    content = (replies[-1] if replies else None) or ""
    return content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
