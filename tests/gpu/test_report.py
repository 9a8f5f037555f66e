"""The report's own logic, on stand-in stages."""

import pytest
import torch

from tests.gpu import report

pytest.importorskip("triton")

FILES = {
    "test_mixed.py": "import pytest\ndef test_good(): pass\ndef test_bad(): assert 1 == 2\n"
    "def test_absent(): pytest.skip('needs two GPUs')\n",
    "test_host.py": "import an_absent_host\n",
    "test_broken.py": "import rlkernels.an_absent_module\n",
}


@pytest.fixture
def run(tmp_path, monkeypatch):
    """`run(commands, *arguments)` gives the exit status and the report."""

    def run(commands, *arguments):
        monkeypatch.setattr(report, "command_of", lambda stage, _: commands[stage])
        status = report.main(["--report-dir", str(tmp_path), *arguments])
        return status, (tmp_path / "report.md").read_text(encoding="utf-8")

    return run


def pytest_on(folder, *names):
    for name in names:
        (folder / name).write_text(FILES[name])
    options = ["-p", "tests.gpu.optional", "--continue-on-collection-errors", "--junitxml", folder / "tests.xml"]
    return ["-m", "pytest", "--disable-plugin-autoload", *options, *(folder / name for name in names)]


def test_a_failed_stage_stops_no_other_and_failures_and_skips_are_named(run, tmp_path):
    commands = {"audit": ["-c", "exit('3 bits differ')"], "tests": pytest_on(tmp_path, *FILES), "benchmarks": ["-V"]}
    status, text = run(commands, "--rehearse")
    assert status == 1
    for expected in (
        "| GPU | none: this is a rehearsal",
        f"| torch | {torch.__version__} |",
        "| [audit](audit.log) | **failed** |",
        "3 bits differ",
        "| [tests](tests.log) | **failed** |",
        "2 failed, 1 passed, 2 skipped",
        "test_bad`: assert 1 == 2",
        "test_broken`: collection failure",
        "- Skipped 1: needs two GPUs\n",
        "test_host.py needs an_absent_host\n",
        "| [benchmarks](benchmarks.log) | passed |",
    ):
        assert expected in text


def test_the_card_is_named_and_stages_can_be_left_out(run, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    for name, value in {"is_available": True, "device_count": 2, "get_device_name": "Some Card"}.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, value=value: value)
    status, text = run({"audit": ["-V"]}, "--stages", "audit")
    assert status == 0 and "| GPU | 2 × Some Card |" in text and "| tests | not selected |" in text


@pytest.mark.parametrize(
    ("has_gpu", "variables", "message"),
    [
        (False, {}, "finds no GPU; --rehearse"),
        (True, {"TRITON_INTERPRET": "1"}, "TRITON_INTERPRET would keep the kernels off the GPU"),
        (True, {"RLKERNELS_BACKEND": "reference"}, "RLKERNELS_BACKEND would replace"),
        (True, {"TRITON_INTERPRET": "0"}, "already holds a report"),
    ],
)
def test_refusals(run, has_gpu, variables, message, tmp_path, monkeypatch, capsys):
    (tmp_path / "report.md").write_text("earlier")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(SystemExit, match="2"):
        run({})
    assert message in capsys.readouterr().err and (tmp_path / "report.md").read_text() == "earlier"
