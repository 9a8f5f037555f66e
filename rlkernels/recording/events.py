"""Reads a run's event logs, and pairs each logged update with its arrays."""

from collections import Counter
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

from rlkernels._checks import as_count, brief
from rlkernels._files.errors import InputError, counted, ranges
from rlkernels._files.json_files import read_records, strict_json
from rlkernels.objectives import DPPO, PPO
from rlkernels.recording import layout

MAX_LOG_BYTES = 64 * 2**20
MAX_UNREADABLE_LINES = 1000
_UNUSED = f"no line of {layout.EVENTS_FILE} uses it; left out"


class Share(NamedTuple):
    """One rank's part of an update."""

    update: int
    epoch: int
    rank: int
    arrays: Path
    logged: dict[str, Any]
    dppo: DPPO | None
    ppo: PPO | None


@dataclass
class RunLog:
    updates: dict[int, list[Share]] = field(default_factory=dict)
    sentinels: list[dict[str, Any]] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def read_run(directory: Path) -> RunLog:
    log = RunLog()
    folders = layout.rank_folders(directory)
    if not any((folder / layout.EVENTS_FILE).exists() for _, folder in folders):
        hint = layout.hint_at_subfolder(directory) or "; give the folder that the run recorded"
        raise InputError(f"{directory / layout.EVENTS_FILE}: no such file{hint}")
    ranks = [(rank, _read_rank(folder, rank, log)) for rank, folder in folders]
    for _, shares in ranks:
        for update, share in shares.items():
            log.updates.setdefault(update, []).append(share)
    if not log.updates:
        about_logs = [warning for warning in log.warnings if not warning.endswith(_UNUSED)]
        cause = f" ({about_logs[0]})" if about_logs else "; the log has no update line"
        raise InputError(f"{directory / layout.EVENTS_FILE}: no readable update{cause}")
    log.updates = dict(sorted(log.updates.items()))

    for rank, shares in ranks:
        if missing := [update for update in log.updates if update not in shares]:
            log.warnings.append(f"rank {rank} has no record of update {ranges(missing)}; the other ranks are pooled")
    for update, (first, *others) in log.updates.items():
        if odd := next((share for share in others if share.epoch != first.epoch), None):
            raise InputError(
                f"{odd.arrays.with_name(layout.EVENTS_FILE)}: update {update} is in epoch {odd.epoch}, "
                f"but in epoch {first.epoch} on rank {first.rank}"
            )
    return log


def _read_rank(folder: Path, rank: int, log: RunLog) -> dict[int, Share]:
    path = folder / layout.EVENTS_FILE
    calls = layout.numbered(folder, layout.CALL_FILE)
    arrays = dict(calls) | {update: call for update, call in calls if call == layout.call_file(folder, update)}
    shares: dict[int, Share] = {}
    other_stages: Counter[str] = Counter()
    other_settings: set[str] = set()
    n_unreadable = 0
    for record in read_records(path, MAX_LOG_BYTES) if path.exists() else ():
        try:
            event = record.fields()
            stage = layout.stage_of(event)
            if stage == "update":
                share = _share(event, rank, folder, arrays)
                if share.update in shares:
                    log.warnings.append(f"{path}, {record.place}: update {share.update} again; the earlier is left out")
                shares[share.update] = share
                other_settings |= _unknown_settings(event)
            elif stage == "sentinel":
                log.sentinels.append(strict_json(event))
            else:
                other_stages[stage] += 1
        except (ValueError, RecursionError) as error:
            log.warnings.append(f"{path}, {record.place}: {error}; left out")
            n_unreadable += 1
            if n_unreadable > MAX_UNREADABLE_LINES:
                raise InputError(f"{path}: over {MAX_UNREADABLE_LINES:,} unreadable lines; the last: {error}") from None

    for stage, count in other_stages.items():
        log.warnings.append(f"{path}: {counted(count, 'line')} of the unknown stage {brief(stage)}; left out")
    log.warnings += [f"{path}: the setting {brief(name)} is unknown; left out" for name in sorted(other_settings)]
    used = {share.arrays for share in shares.values()}
    log.warnings += [f"{call}: {_UNUSED}" for _, call in calls if call not in used]
    return shares


def _share(event: dict[str, Any], rank: int, folder: Path, arrays: dict[int, Path]) -> Share:
    update, epoch = as_count("update", event.get("update")), as_count("epoch", event.get("epoch"))
    if update is None or epoch is None:
        raise ValueError(f"it gives no {'update' if update is None else 'epoch'} number")
    return Share(
        update,
        epoch,
        rank,
        arrays.get(update) or layout.call_file(folder, update),
        {name: strict_json(event[name]) for name in layout.LOGGED_COUNTS if event.get(name) is not None},
        layout.decode_settings(DPPO, event.get("dppo")),
        layout.decode_settings(PPO, event.get("ppo")),
    )


def _unknown_settings(event: dict[str, Any]) -> set[str]:
    return {
        f"{key}.{name}"
        for key, kind in (("dppo", DPPO), ("ppo", PPO))
        for name in set(event.get(key) or ()) - {setting.name for setting in fields(kind)}
    }
