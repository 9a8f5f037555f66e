import os

import pytest

from rlkernels.cli import main
from tests.support.reports import DATA

NAME, SHOWN = "a\x1b[2J\n\x9b\u202eb", r"a\x1b[2J\n\x9b\u202eb"


@pytest.mark.parametrize(
    "arguments",
    [
        ["drift", NAME],
        ["trajectories", NAME],
        ["audit", NAME],
        ["audit", "--losses", NAME],
        ["calibrate", NAME, "--labels", "yes", "no"],
        ["calibrate", "logits.jsonl", "--model", NAME],
    ],
    ids=range(6),
)
def test_a_missing_file_is_named_in_one_line_of_text(capsys, arguments):
    assert main(arguments) == 2
    errors = capsys.readouterr().err
    assert SHOWN in errors and errors.removesuffix("\n").isprintable()


def test_the_audit_refuses_a_missing_file_before_it_replays_anything(monkeypatch):
    monkeypatch.delattr("rlkernels.audit.replay._Replay")
    assert main(["audit", str(DATA / "run" / "call-u01.npz"), NAME]) == 2


def test_a_surplus_file_is_named_as_text(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["drift", "run", NAME])
    assert f"unrecognized arguments: {SHOWN}" in capsys.readouterr().err


@pytest.mark.skipif(os.name == "nt", reason="Windows allows no such name")
def test_a_written_file_is_named_as_text(capsys, tmp_path):
    assert main(["trajectories", str(DATA / "trajectories"), "--no-graph", "--output-dir", str(tmp_path / NAME)]) == 0
    assert f"Wrote {tmp_path}/{SHOWN}/trajectory_analysis.csv\n" in capsys.readouterr().out
