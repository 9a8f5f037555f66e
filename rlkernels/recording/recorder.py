"""`RunRecorder`."""

import json
import logging
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rlkernels._checks import checked_count
from rlkernels._files.paths import replacing, user_path
from rlkernels.backends.interface import check_cu_seqlens
from rlkernels.objectives import DPPO, PPO
from rlkernels.ops.tokens.drift_stats import drift_stats, drift_tokens
from rlkernels.recording import layout, storage
from rlkernels.recording.batches import DIVERGENCE_KEY, KEYS, Batch
from rlkernels.recording.episodes import encode_episodes

MAX_UNWRITTEN = 16  # updates that wait in memory while the disk refuses them

_log = logging.getLogger(__name__)


class _Update(NamedTuple):
    batch: Batch
    divergence: Tensor | None
    line: str


class RunRecorder:
    """Writes the folder that `rlkernels drift` and `rlkernels trajectories` read.

        recorder = RunRecorder("run")
        recorder.record_episodes(step, completions, rewards)          # when rollouts arrive
        for micro_batch in ...:
            recorder.add(logprobs, old_logprobs, advantages, mask)    # what the loss saw
        recorder.finish_update(update, epoch=1, dppo=objective)       # at the optimizer's step

    Args:
        directory: the folder, whose format `help("rlkernels.recording")` describes.
        rank, world_size: by default those of torch.distributed, and then the variables RANK and WORLD_SIZE. Each rank
            makes its own recorder on the same folder, and records its share under the same update and step numbers.
            The recorders never communicate. The reports pool them, and name any update that a rank lacks.

    Every call leaves the folder complete, so there is nothing to close, and a kill loses only the open update. A
    call that fails, as on a full disk, leaves nothing half written and can be repeated.

    To resume, make a new recorder on the same folder and go on with the trainer's own numbers. It clears away the
    `.partial` files of a kill. If its first update, or its first step, is not later than the recorded ones, as after a
    restart from an earlier checkpoint, the records from that number on move to a folder `superseded_N`, which the
    reports ignore. Rank 0 also sets aside the abandoned records of ranks that `world_size` no longer includes.

    Nothing is overwritten, even if the earlier recorder is still in use; for writes at the very same moment, that
    relies on the file system's `flock`. events.jsonl is rewritten only to take superseded updates out of it, or if it
    is not UTF-8. It is first copied, byte for byte, to `superseded_N/events.original.jsonl`.
    """

    def __init__(
        self, directory: str | os.PathLike[str], *, rank: int | None = None, world_size: int | None = None
    ) -> None:
        if rank is None:
            rank, detected_size = _detect_rank()
            world_size = detected_size if world_size is None else world_size
        self._rank = checked_count("rank", rank)
        self._world_size = math.inf if world_size is None else checked_count("world_size", world_size, self._rank + 1)
        self._directory = user_path(directory).absolute()
        self._folder = layout.rank_folder(self._directory, self._rank)
        self._micro_batches: list[Batch] = []
        self._divergences: list[Tensor] = []
        self._unwritten: dict[int, _Update] = {}
        self._last_update: int | None = None
        self._n_episodes: Counter[int] = Counter()

        layout.check_format(self._directory)
        self._folder.mkdir(parents=True, exist_ok=True)
        if not (self._directory / layout.FORMAT_FILE).exists():
            # Rank 0 may clear this partial file away, but only once it has written its own.
            with suppress(FileNotFoundError), replacing(self._directory / layout.FORMAT_FILE) as stream:
                stream.write(f"{json.dumps({'format_version': layout.FORMAT_VERSION})}\n".encode())
        with storage.locked(self._folder):
            storage.remove_partial_files(self._directory, self._answers_for)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._divergences, self._unwritten = [], {}  # the first release pickled neither
        vars(self).update(state)

    def add(
        self,
        logprobs: Tensor,
        old_logprobs: Tensor,
        advantages: Tensor | None = None,
        mask: Tensor | None = None,
        *,
        divergence: Tensor | None = None,
        cu_seqlens: Tensor | None = None,
    ) -> None:
        """Copies a micro-batch to the host, as part of the open update. The arguments are those of `drift_stats`.

        Micro-batches may differ in rows and width. `old_logprobs` is what the trust region is anchored on, and `mask`
        selects the tokens of the loss. If the loss uses a top-K `divergence`, give it with every micro-batch of the
        update, so that the report masks the tokens that the loss masked. The copy waits for the GPU.
        """
        tokens = drift_tokens(logprobs, old_logprobs, advantages, mask, divergence, cu_seqlens)
        if self._micro_batches and bool(self._divergences) != (divergence is not None):
            raise ValueError("divergence must be given with all of an update's micro-batches, or with none")
        shape, dtype = tokens.logprobs.shape, torch.promote_types(logprobs.dtype, torch.float32)

        def copied(values: Tensor) -> Tensor:
            return values.detach().to("cpu", dtype, copy=True)

        advantage = copied(tokens.advantages)
        if tokens.cu_seqlens is not None:
            check_cu_seqlens(offsets := tokens.cu_seqlens.cpu(), shape[1])
            if advantage.shape != shape:  # no statistic depends on the sequences in any other way
                advantage = advantage[:, 0].repeat_interleave(offsets.diff())
        live = torch.ones(shape, dtype=torch.bool, device="cpu") if tokens.mask is None else (tokens.mask != 0).cpu()
        batch = Batch(copied(tokens.logprobs), copied(tokens.old_logprobs), advantage.expand(shape), live)
        if tokens.divergence is not None:
            self._divergences.append(copied(tokens.divergence))
        self._micro_batches.append(batch)

    def finish_update(self, update: int, *, epoch: int = 1, dppo: DPPO = DPPO(), ppo: PPO = PPO()) -> None:
        """Writes the micro-batches added since the last call as one update. With none, the update has no tokens.

        `update` counts optimizer steps and must rise from call to call. `epoch` is the pass over the same rollouts: 1
        when they are fresh, 2 when they are used a second time. It is not the pass over the dataset. `dppo` and `ppo`
        carry the δ, cap and ε in force, which may change between updates. They are stored with the counts that they
        give, so that the report can check those. Under another objective, the counts say what these two would do.

        If the write fails, the update waits in memory, and the next call writes it under its own number. If you add
        micro-batches again and finish the same update, they replace the waiting ones. At most 16 updates wait; beyond
        that, the oldest is dropped with a warning.
        """
        update = checked_count("update", update, 0 if self._last_update is None else self._last_update + 1)
        epoch = checked_count("epoch", epoch, 1)
        # A caller that tries again repeats either this call alone, or its micro-batches too.
        if update in self._unwritten and not self._micro_batches:
            batch, divergence, _ = self._unwritten[update]
        else:
            batch, divergence = _stack(self._micro_batches), _pad(self._divergences) if self._divergences else None
        stats = drift_stats(*batch, divergence=divergence, dppo=dppo, ppo=ppo, quantiles=()).to_dict()
        event = {
            "stage": "update",
            "update": update,
            "epoch": epoch,
            **{name: stats[name] for name in layout.LOGGED_COUNTS},
            "dppo": layout.encode_settings(dppo),
            "ppo": layout.encode_settings(ppo),
        }
        self._unwritten[update] = _Update(batch, divergence, json.dumps(event))
        self._micro_batches, self._divergences = [], []
        try:
            with storage.locked(self._folder):
                for number in sorted(number for number in self._unwritten if number <= update):
                    self._write_update(number)
        finally:
            if len(self._unwritten) > MAX_UNWRITTEN:
                del self._unwritten[oldest := min(self._unwritten)]
                _log.warning("Update %d is lost: it could not be written, and %d others wait.", oldest, MAX_UNWRITTEN)

    def record_episodes(
        self,
        step: int,
        completions: Sequence[str],
        rewards: Sequence[float | None] | Tensor,
        *,
        parsed: Sequence[str | None] | None = None,
        n_tokens: Sequence[int] | Tensor | None = None,
        n_steps: Sequence[int] | Tensor | None = None,
    ) -> None:
        """Writes one trajectory for each completion. Further calls with the same `step` add to it.

        Record rollouts once, not once an epoch. `completions` are the final messages decoded with their special
        tokens but without padding. `parsed` is what the reward function saw of each, by default the completion.
        `n_tokens` and `n_steps` are each episode's tokens and turns. A reward of None or NaN is stored as missing.
        """
        step = checked_count("step", step)
        episodes = encode_episodes(completions, rewards, parsed, n_tokens, n_steps)
        with storage.locked(self._folder), storage.all_or_none() as written:
            if not self._n_episodes:
                storage.set_aside_episodes(self._directory, step, self._rank, self._answers_for)
            index = self._n_episodes[step]
            for episode in episodes:
                # Another recorder may have written to this step.
                while (path := layout.episode_file(self._directory, step, self._rank, index)).exists():
                    index += 1
                path.parent.mkdir(parents=True, exist_ok=True)
                with replacing(path, sync=False) as stream:
                    stream.write(episode)
                written.append(path)
                index += 1
            self._n_episodes[step] = index

    def _answers_for(self, rank: int) -> bool:
        return rank == self._rank or (self._rank == 0 and rank >= self._world_size)

    def _write_update(self, update: int) -> None:
        batch, divergence, line = self._unwritten[update]
        path = layout.call_file(self._folder, update)
        if self._last_update is None:
            for rank, folder in layout.rank_folders(self._directory):
                if self._answers_for(rank):
                    storage.set_aside_updates(folder, update)
        elif path.exists():
            _log.warning("Another recorder writes as rank %d too. Give each its own rank or folder.", self._rank)
            storage.set_aside_updates(self._folder, update)

        arrays: dict[str, Any] = {key: values.numpy() for key, values in zip(KEYS, batch, strict=True)}
        if divergence is not None:
            arrays[DIVERGENCE_KEY] = divergence.numpy()
        # The line commits the update, so the arrays go first.
        with storage.all_or_none() as written:
            with replacing(path) as stream:
                np.savez(stream, **arrays)
            written.append(path)
            storage.append_line(self._folder / layout.EVENTS_FILE, line)
        del self._unwritten[update]
        self._last_update = update


def _detect_rank() -> tuple[int, int | None]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    if not (rank := os.environ.get("RANK")):
        return 0, 1
    world_size = os.environ.get("WORLD_SIZE")
    return int(rank), int(world_size) if world_size else None


def _stack(micro_batches: list[Batch]) -> Batch:
    if not micro_batches:
        empty = torch.zeros(0, 0, dtype=torch.float32, device="cpu")
        return Batch(empty, empty, empty, empty.bool())
    return Batch._make(map(_pad, zip(*micro_batches, strict=True)))


def _pad(parts: Sequence[Tensor]) -> Tensor:
    """Rows under one another, padded on the right with zeros."""
    width = max(part.shape[1] for part in parts)
    return torch.cat([torch.nn.functional.pad(part, (0, width - part.shape[1])) for part in parts])


# The first release pickled recorders under this name.
sys.modules["rlkernels.diagnostics.recorder"] = sys.modules[__name__]
