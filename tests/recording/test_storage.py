"""Resuming, failing and competing recorders lose nothing, and count nothing twice."""

import errno
import json
import os
import threading
import uuid
from contextlib import contextmanager

import pytest
import torch

import rlkernels as rk
from rlkernels.diagnostics import analyze_drift, analyze_trajectories
from rlkernels.recording import recorder as recorder_module
from rlkernels.recording.batches import load_batch
from tests.support.reports import ANSWER, contents, random_batch, read_events, record

NOTE = b'{"stage": "sentinel", "note": "caf\xe9"}\n'


def updates(folder):
    return [row["update"] for row in analyze_drift(folder)["updates"]]


def lines(log, **style):
    return "".join(json.dumps(event, **style) + "\n" for event in log)


@contextmanager
def full_disk(monkeypatch, name, after):
    """The function of `os` works that many times, and then fails."""
    real, calls = getattr(os, name), iter(range(after))

    def failing(*arguments):
        if next(calls, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, name, failing)
        yield


SPELLINGS = {
    "cp1252": lambda log: NOTE + lines(log).encode() + NOTE,
    "indented": lambda log: lines(log, indent=2).encode(),
    "indented, bom and crlf": lambda log: lines(log, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "array": lambda log: json.dumps(log).encode(),
    "indented array": lambda log: json.dumps(log, indent=1).encode(),
    "utf-16": lambda log: (lines(log) + "a note\n").encode("utf-16"),
    "utf-16 array": lambda log: json.dumps(log, indent=1).encode("utf-16"),
    "newest first": lambda log: lines(log[::-1]).rstrip().encode(),
}


@pytest.mark.parametrize("resume_at", [3, 4])
@pytest.mark.parametrize("spelling", SPELLINGS)
def test_resuming_keeps_every_byte_and_every_update(tmp_path, spelling, resume_at):
    record(tmp_path, [1, 2, 3])
    stored = SPELLINGS[spelling](read_events(tmp_path))
    (tmp_path / "events.jsonl").write_bytes(stored)
    record(tmp_path, [resume_at, resume_at + 1])
    assert any(data.startswith(stored) for data in contents(tmp_path).values())
    analysis = analyze_drift(tmp_path)
    assert ([row["update"] for row in analysis["updates"]], analysis["warnings"]) == (list(range(1, resume_at + 2)), [])
    if resume_at == 3:
        assert updates(tmp_path / "superseded_2") == [3]
    if spelling == "cp1252":
        assert len(analysis["sentinels"]) == resume_at - 2


@pytest.mark.parametrize(("n_whole", "rest"), [(0, b"\0" * 40), (2, b"\0" * 40), (2, b'{"stage": "upd')])
def test_resuming_after_a_crash_in_the_last_line(tmp_path, n_whole, rest):
    record(tmp_path, range(1, n_whole + 2))
    stored = lines(read_events(tmp_path)[:n_whole]).encode() + rest
    (tmp_path / "events.jsonl").write_bytes(stored)
    record(tmp_path, [n_whole + 1])
    assert any(data.startswith(stored) for data in contents(tmp_path).values())
    assert updates(tmp_path) == list(range(1, n_whole + 2))


def stored_arrays(folder):
    return sorted(load_batch(path).logprobs.sum().item() for path in folder.rglob("*.npz"))


def test_two_recorders_of_one_rank_overwrite_nothing(tmp_path, caplog):
    first, second = record(tmp_path, [1]), record(tmp_path, [2])
    for seed, recorder, update in ((3, first, 2), (4, second, 3), (5, first, 3), (6, first, 4)):
        recorder.add(*random_batch(seed))
        recorder.finish_update(update)
    assert stored_arrays(tmp_path) == sorted(random_batch(seed)[0].sum().item() for seed in range(1, 7))
    analysis = analyze_drift(tmp_path)
    assert (analysis["updates_executed"], analysis["warnings"], analysis["count_mismatches"]) == (4, [], [])
    assert "Another recorder writes as rank 0" in caplog.text


@pytest.mark.skipif(os.name == "nt", reason="needs flock")
def test_two_recorders_at_the_same_moment(tmp_path):
    threads = [threading.Thread(target=record, args=(tmp_path, range(12))) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (len(stored_arrays(tmp_path)), len(list(tmp_path.rglob("rank0_*.json")))) == (24, 48)
    assert analyze_drift(tmp_path)["warnings"] == []


def test_episodes_that_are_recorded_again_after_a_failure_count_once(tmp_path, monkeypatch):
    recorder = record(tmp_path, [1])
    with full_disk(monkeypatch, "replace", after=2):
        recorder.record_episodes(1, [ANSWER] * 4, [0.0] * 4)
    recorder.record_episodes(1, [ANSWER] * 4, [0.0] * 4)
    assert analyze_trajectories(tmp_path).steps[0].total_files == 2 + 4


@pytest.mark.parametrize("after", [0, 1], ids=["arrays", "line"])
@pytest.mark.parametrize("then", ["finish again", "add and finish again", "go on"])
def test_a_failed_update_is_written_once_under_its_own_number(tmp_path, monkeypatch, after, then):
    record(tmp_path / "clean", [1, 2, 3])
    recorder = record(tmp_path / "run", [1])
    recorder.record_episodes(2, [ANSWER] * 2, [1.0] * 2)
    recorder.add(*random_batch(2))
    before = contents(tmp_path / "run")
    with full_disk(monkeypatch, "fsync", after):
        recorder.finish_update(2)
    assert contents(tmp_path / "run") == before
    if then == "add and finish again":
        recorder.add(*random_batch(2))
    if then != "go on":
        recorder.finish_update(2)
    recorder.record_episodes(3, [ANSWER] * 2, [1.0] * 2)
    recorder.add(*random_batch(3))
    recorder.finish_update(3)
    assert contents(tmp_path / "run") == contents(tmp_path / "clean")


def test_a_disk_that_stays_full_does_not_fill_the_memory(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(recorder_module, "MAX_UNWRITTEN", 2)
    recorder = record(tmp_path, [1])
    for update in (2, 3, 4):
        recorder.add(*-torch.rand(3, 2, 5))
        with full_disk(monkeypatch, "fsync", after=0):
            recorder.finish_update(update)
    recorder.finish_update(5)
    assert updates(tmp_path) == [1, 3, 4, 5] and "Update 2 is lost" in caplog.text


def test_resuming_clears_this_ranks_partial_files_and_no_others(tmp_path):
    for rank in (0, 1):
        record(tmp_path, [1], rank=rank, world_size=2)
    suffix = f"{uuid.uuid4().hex}.partial"
    by_rank = [
        [f".call-u02.npz.{suffix}", f".{suffix}", f"step_1/train/.rank0_2.json.{suffix}", f"step_1/train/.{suffix}"],
        [f"rank_1/.call-u02.npz.{suffix}", f"step_1/train/.rank1_2.json.{suffix}"],
    ]
    for name in (*by_rank[0], *by_rank[1], ".notes.partial"):
        (tmp_path / name).touch()
    for rank, left in enumerate([by_rank[1], []]):
        rk.RunRecorder(tmp_path, rank=rank, world_size=2)
        assert set(tmp_path.rglob("*.partial")) == {tmp_path / name for name in (*left, ".notes.partial")}
