"""The harness of benchmarks/, on toy contenders and made-up results."""

import importlib
import re
from functools import partial

import pytest
import torch

from benchmarks.harness import chart, contest, machine, page, targets
from benchmarks.harness.contest import Case, Contender, floor, ours, rival
from benchmarks.harness.results import OURS, Figures, Result, read


def run(*others, **options):
    inputs = (torch.arange(8.0, device=machine.DEVICE),)
    check = partial(contest.assert_near, tolerance=1e-6)
    return contest.run(Case("toy", inputs, [ours(lambda x: 2 * x), *others], check, **options), quick=True)


def loss_result(compiled_seconds, machine_name="first machine", **options):
    figures = {
        OURS: Figures("ours", 0.002, 5, 3_000_000),
        "compiled": Figures("rival", compiled_seconds, 5, 9_000_000),
        "verl": Figures("rival", note="verl is not installed"),
        "floor: one pass": Figures("floor", 0.001, 5),
    }
    return Result("DPPO loss", machine_name, figures, **options)


def region(folder, name):
    text = (folder / page.PAGE).read_text(encoding="utf-8")
    return re.search(rf"<!-- generated: {name} -->(.*?)<!-- end -->", text, re.DOTALL)[1]


def test_only_rivals_that_agree_are_timed():
    result = run(rival("right", lambda x: x + x), rival("wrong", lambda x: 3 * x), floor("floor", torch.clone))
    assert {name for name, row in result.figures.items() if row.seconds} == {OURS, "right", "floor"}
    assert result.figures["wrong"].failed
    assert result.figures["wrong"].note.startswith("disagrees: relative error 0.5")
    assert result.fastest_rival() is None, "the one that failed might have been the fastest"


def test_a_rival_that_cannot_run_is_shown_with_the_reason():
    result = run(
        Contender("absent", lambda: importlib.import_module("no_such_rival")),
        rival("huge", lambda x: x + x, needs_bytes=1e15),
        rival("skipped", lambda x: x + x, skip="needs a GPU"),
        rival("broken", lambda x: 1 // 0),
    )
    assert [(row.note, row.failed) for row in result.figures.values() if not row.seconds] == [
        ("no_such_rival is not installed", False),
        ("would need 1000000 GB", False),
        ("needs a GPU", False),
        ("fails: integer division or modulo by zero", True),
    ]


def test_a_failure_of_ours_is_raised():
    with pytest.raises(ZeroDivisionError):
        run(ours(lambda x: 1 // 0, "ours again"))


def test_the_peak_counts_a_temporary_and_leaves_out_the_outputs():
    def wasteful(x):
        return 2 * x * torch.ones(25_000_000, device=x.device)[0]

    peak = run(rival("wasteful", wasteful), output_bytes=20_000_000).figures["wasteful"].peak_bytes
    if peak is None:
        pytest.skip("this system does not tell the peak")
    assert peak == pytest.approx(80e6, abs=10e6)


@pytest.mark.parametrize(
    ("compiled_seconds", "quick", "ending"),
    [
        (0.012, False, "6.00× | met |"),
        (0.008, False, "4.00× | met; **aim missed** |"),
        (0.005, False, "2.50× | **missed** |"),
        (0.012, True, "6.00× | not judged: a quick run |"),
    ],
)
def test_targets_are_judged_by_the_results(compiled_seconds, quick, ending):
    rows = targets.table({"loss/DPPO large": loss_result(compiled_seconds, quick=quick)}).splitlines()[2:]
    assert [row for row in rows if "not measured" not in row] == [
        f"| DPPO loss, 512×8,192 | speed over compiled | at least 3×, aim 5× | {ending}"
    ]


def test_a_partial_run_keeps_the_other_tables_and_their_machine(tmp_path):
    page.save(tmp_path, {"loss/DPPO large": loss_result(0.012), "mask/large": loss_result(0.004)})
    for cell in ("**2.00 ms**<br>3 MB", "12.0 ms (6.00×)<br>9 MB", "verl is not installed", "rlkernels takes 2.00×"):
        assert cell in region(tmp_path, "loss")

    page.save(tmp_path, {"mask/large": loss_result(0.006, "second machine")})
    assert "(6.00×)" in region(tmp_path, "loss") and "Machine 1." in region(tmp_path, "loss")
    assert "(3.00×)" in region(tmp_path, "mask") and "Machine 2." in region(tmp_path, "mask")
    assert region(tmp_path, "machines").strip() == "1. first machine\n2. second machine"
    assert "6.00× | met" in region(tmp_path, "targets")

    chart.draw(read(tmp_path / page.DATA), tmp_path / page.CHART)
    assert (tmp_path / page.CHART).read_bytes().startswith(b"\x89PNG")


def test_a_result_without_a_table_is_refused_but_kept(tmp_path):
    with pytest.raises(ValueError, match="region for new-op"):
        page.save(tmp_path, {"new-op/usual": loss_result(0.012)})
    assert read(tmp_path / page.DATA) == {"new-op/usual": loss_result(0.012)}


def test_the_published_page_shows_the_published_results():
    text, results = (page.DOCS / page.PAGE).read_text(encoding="utf-8"), read(page.DOCS / page.DATA)
    assert page.fill(text, results) == text
    assert {target.key for target in targets.TARGETS} <= set(results)
