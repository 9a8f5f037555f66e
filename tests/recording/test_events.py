"""The reader of a run's logs, seen through the drift report."""

import json

import pytest

from rlkernels.diagnostics import InputError, analyze_drift, drift
from rlkernels.recording import events
from tests.support.reports import DATA, read_events


@pytest.fixture(scope="module")
def clean():
    return analyze_drift(DATA / "run")


def lines(log, ending="\n", **style):
    return "".join(json.dumps(event, **style) + ending for event in log)


def with_updates(change):
    return lambda log: lines(change(event) if "update" in event else event for event in log).encode()


@pytest.mark.parametrize(
    "spell",
    {
        "compact": lambda log: lines(log, separators=(",", ":")).encode(),
        "indented": lambda log: lines(log, indent=2).encode(),
        "array": lambda log: json.dumps(log, indent=1).encode(),
        "bom and crlf": lambda log: lines(log, "\r\n").encode("utf-8-sig"),
        "joined files": lambda log: b"".join(lines([event]).encode("utf-8-sig") for event in log),
        "utf-16": lambda log: lines(log, "\r\n").encode("utf-16"),
        "cr": lambda log: lines(log, "\r").encode(),
        "blank lines": lambda log: lines(log, "\n\n \t\n").encode(),
        "no last newline": lambda log: lines(log).rstrip().encode(),
        "null fields": with_updates(lambda event: event | {"dppo_masked": None, "dppo": None, "stage": None}),
        "null settings": with_updates(lambda event: event | {"dppo": {"metric": None}, "ppo": {"epsilon": ""}}),
        "numerals": with_updates(lambda event: {key: str(value) for key, value in event.items()}),
        "floats": with_updates(lambda event: event | {"update": float(event["update"]), "stage": " Update"}),
        "separator in text": lambda log: lines([log[0] | {"note": "a\u2028b"}, *log[1:]], ensure_ascii=False).encode(),
    }.items(),
    ids=lambda item: item[0],
)
def test_spellings_of_the_log(run, clean, spell):
    (run / "events.jsonl").write_bytes(spell[1](read_events(run)))
    assert analyze_drift(run) == clean


def test_stray_files_and_other_padding(run, clean):
    (run / "call-u01.npz").rename(run / "call-u0001.npz")
    (run / "call-u02.npz").rename(run / "call-u2.npz")
    for name in (".DS_Store", "._call-u03.npz", "call-u03.npz.bak", "analysis.json", "rank_1"):
        (run / name).write_bytes(b"\0")
    assert analyze_drift(run) == clean


@pytest.mark.parametrize("line", [5, 19])
def test_the_nul_bytes_of_a_crash_are_named_and_spare_the_lines_after_them(run, clean, line):
    rows = (run / "events.jsonl").read_bytes().splitlines(keepends=True)
    (run / "events.jsonl").write_bytes(b"".join([*rows[: line - 1], b"\0" * 40 + b"\n", *rows[line - 1 :]]))
    analysis = analyze_drift(run)
    (warning,) = analysis["warnings"]
    assert f"events.jsonl, line {line}: cut off or not JSON" in warning
    assert analysis | {"warnings": []} == clean


def test_a_cut_off_line_is_named_and_left_out(run):
    (run / "events.jsonl").write_text(lines(read_events(run)[:17])[:-40])
    analysis = analyze_drift(run)
    assert (analysis["updates_executed"], analysis["pooled"]["epoch2_n_calls"]) == (15, 7)
    assert analysis["pooled"]["epoch2_n_loss_tokens"] == 3690 - 512
    assert "events.jsonl, line 17: cut off" in analysis["warnings"][0]
    assert "call-u16.npz: no line" in analysis["warnings"][1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("[1]", "line 19: not a JSON object"),
        ("[" * 100_000, "line 19: cut off or not JSON"),
        ('{"stage": "update", "update": 17, "epoch": null}', "line 19: it gives no epoch number"),
        ('{"stage": "update", "update": 1.5, "epoch": 1}', "line 19: update must be a whole number"),
        ('{"update": 17, "epoch": 1, "dppo": {"delta": -1}}', "line 19: dppo: delta must be greater than 0"),
        ('{"stage": "update", "update": 16, "epoch": 2}', "line 19: update 16 again"),
        (json.dumps({"update": 17, "epoch": 1, "dppo": {"delta": 10**400}}), "line 19: dppo: delta must be a number"),
        ('{"stage": "eval"}', "1 line of the unknown stage 'eval'"),
    ],
    ids=range(8),
)
def test_lines_that_do_not_count_are_named(run, clean, line, cause):
    (run / "events.jsonl").write_text(lines(read_events(run)) + line)
    analysis = analyze_drift(run)
    assert analysis["pooled"] == clean["pooled"]
    (warning,) = analysis["warnings"]
    assert cause in warning


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("events.jsonl", None, "events.jsonl: no such file"),
        ("events.jsonl", "", "events.jsonl: no readable update; the log has no update line"),
        ("events.jsonl", "\0" * 4096, "events.jsonl: no readable update .*line 1: cut off or not JSON"),
        ("events.jsonl", "text\n" * 1001, "events.jsonl: over 1,000 unreadable lines"),
        ("call-u16.npz", None, "call-u16.npz: No such file"),
        ("call-u16.npz", "text", "call-u16.npz: not a readable .npz file"),
        ("format.json", '{"format_version": 2}', "format.json: format version 2, .* upgrade rlkernels"),
        ("format.json", "{", "format.json: cut off"),
    ],
    ids=range(8),
)
def test_unusable_runs_fail_before_the_long_work(run, name, content, cause):
    if content is None:
        (run / name).unlink()
    else:
        (run / name).write_text(content)
    with pytest.raises(InputError, match=cause):
        analyze_drift(run, progress=lambda *_: pytest.fail("a file was pooled"))


def test_size_limits(run, monkeypatch):
    monkeypatch.setattr(drift, "MAX_EPOCH_POSITIONS", 4000)
    with pytest.raises(InputError, match="epoch 1 passes the limit of 4,000 tokens"):
        analyze_drift(run, progress=lambda *_: pytest.fail("a file was pooled"))
    with (run / "events.jsonl").open("ab") as stream:
        stream.truncate(events.MAX_LOG_BYTES + 1)
    with pytest.raises(InputError, match="67,108,865 bytes; the limit is 64 MiB"):
        analyze_drift(run)
