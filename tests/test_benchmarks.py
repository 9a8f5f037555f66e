"""The harness of benchmarks/, on toy contenders and made-up results."""

import importlib
from functools import partial

import pytest
import torch

from benchmarks.harness import contest, machine, page, results
from benchmarks.harness.contest import Case, Contender, floor, ours, rival
from benchmarks.harness.results import OURS, Figures, Result, Results
from benchmarks.harness.section import Headline, Section

REGIONS = "machines", "headlines", "sections"
TEMPLATE = "".join(f"<!-- generated: {name} -->\n<!-- end -->\n" for name in REGIONS)


@pytest.fixture
def run(benchmark):
    """pytest-benchmark turns itself off beside xdist."""
    benchmark.disabled = False

    def run(*others, **options):
        inputs, check = (torch.arange(8.0, device=machine.DEVICE),), partial(contest.assert_near, tolerance=1e-6)
        case = Case(inputs, [ours(lambda x: 2 * x), *others], check, **options)
        return contest.run(benchmark, "toy", case, least_calls=3, seconds=0)

    return run


def loss_result(compiled_seconds, floor_seconds=0.001, machine="a CPU"):
    figures = {
        OURS: Figures("ours", 0.002, 0.00004, 0.0019, 5, 3_000_000),
        "compiled": Figures("rival", compiled_seconds, 0.04 * compiled_seconds, compiled_seconds, 3, 9_000_000),
        "verl": Figures("rival", note="verl is not installed"),
        "floor: one pass": Figures("floor", floor_seconds, 0, floor_seconds, 5),
    }
    return Result(figures, {"products": 3}, machine=machine)


@pytest.mark.parametrize("small_inputs", [None, (torch.ones(1),)])
def test_only_rivals_that_agree_get_a_figure(run, small_inputs):
    others = rival("right", lambda x: x + x), rival("wrong", lambda x: 3 * x), floor("floor", torch.clone)
    result = run(*others, small_inputs=small_inputs)
    assert {name: row.calls for name, row in result.figures.items()} == {OURS: 3, "right": 3, "wrong": 0, "floor": 3}
    assert result.figures["wrong"].failed
    assert result.figures["wrong"].note.startswith("disagrees: relative error 0.5")
    assert result.fastest("") is None, "the one that failed might have been the fastest"


def test_each_turn_is_a_benchmark_of_pytest_benchmark_and_the_figures_pool_them(run, benchmark, monkeypatch):
    turns, pedantic = [], type(benchmark).pedantic
    monkeypatch.setattr(type(benchmark), "pedantic", lambda *args, **kw: turns.append(args[0]) or pedantic(*args, **kw))
    figures = run(rival("right", lambda x: x + x)).figures
    assert [(turn.group, turn.fullname.rpartition("::")[2], turn.extra_info["role"]) for turn in turns] == [
        ("toy", f"{name}, turn {number}", row.role) for number in (1, 2, 3) for name, row in figures.items()
    ]
    assert figures["right"].seconds == sorted(turn.stats["median"] for turn in turns[1::2])[1]


def test_a_slow_case_spends_no_call_at_full_size_on_anything_but_timing(run):
    sizes = []
    run(rival("slow", lambda x: sizes.append(len(x)) or x + x), small_inputs=(torch.ones(1),))
    assert sizes == [1, 8, 8, 8] or machine.ON_GPU


def test_contenders_take_turns_and_each_finds_the_pages_that_it_needs(run, monkeypatch):
    events = []
    monkeypatch.setattr(machine, "wake_free_pages", events.append)
    monkeypatch.setattr(machine, "watch_peak", lambda: lambda: 7)
    others = (rival(name, lambda x, name=name: events.append(name) or x + x) for name in "ab")
    run(*others)
    assert events[-10:] == [7, 7, "a", 7, "b"] * 2


def test_a_rival_that_cannot_run_is_shown_with_the_reason(run):
    result = run(
        Contender("absent", lambda: importlib.import_module("no_such_rival")),
        rival("huge", lambda x: x + x, needs_bytes=1e15),
        rival("skipped", lambda x: x + x, skip="needs a GPU"),
        rival("broken", lambda x: [][0]),
    )
    assert [(row.note, row.failed) for row in result.figures.values() if not row.seconds] == [
        ("no_such_rival is not installed", False),
        ("would need 1000000 GB", False),
        ("needs a GPU", False),
        ("fails: list index out of range", True),
    ]


def test_a_failure_of_ours_is_raised(run):
    with pytest.raises(AssertionError, match="relative error"):
        run(ours(lambda x: 3 * x, "ours again"))


def test_the_peak_counts_a_temporary_and_leaves_out_the_outputs(run):
    def wasteful(x):
        return 2 * x * torch.ones(25_000_000, device=x.device)[0]

    peak = run(rival("wasteful", wasteful), output_bytes=20_000_000).figures["wasteful"].peak_bytes
    if peak is None:
        pytest.skip("this system does not tell the peak")
    assert peak == pytest.approx(80e6, abs=10e6)


def test_a_floor_that_is_beaten_gives_no_ratio():
    beaten = loss_result(0.012, floor_seconds=0.003)
    text = page.fill(TEMPLATE, {"toy": Section("Toy", "", 1)}, Results(files={"toy": {"loss": beaten}}))
    assert "**beaten, so no floor**" in text


def test_the_page_is_built_from_several_runs(tmp_path):
    skipped = Result(note="they need a GPU")
    results.save(tmp_path, Results(False, {"toy": {"loss": loss_result(0.004), "head": skipped}}))
    results.save(tmp_path, Results(False, {"toy": {"loss": loss_result(0.012)}}))
    assert results.can_join(tmp_path, Results()) and not results.can_join(tmp_path, Results(quick=True))

    headline = Headline(["loss", "head"], "A loss", {"verl": "verl", "compiled": "the compiler"})
    text = page.fill(TEMPLATE, {"toy": Section("The loss", "Its text.", 1, [headline])}, results.read(tmp_path))
    for expected in (
        "| [A loss](docs/benchmarks.md#the-loss) | the compiler | 6.0× | 33% |",
        "| rlkernels | **2.00 ms ±1%**, 3 MB |",
        "| compiled | 6.00× ±3%, 9 MB |",
        "| verl | verl is not installed |",
        "| our time over one pass | 2.00× ±1% |",
        "Some cases were not run, because they need a GPU.",
    ):
        assert expected in text


def test_a_headline_spans_its_cases_and_files_of_one_title_share_a_table():
    headline = Headline(["slow", "fast"], "A loss", {"compiled": "the compiler"})
    shown = {"a": Section("Toy", "One.", 1, [headline]), "b": Section("Toy", "Two.", 2)}
    files = {"a": {"fast": loss_result(0.008), "slow": loss_result(0.004)}, "b": {"mask": loss_result(0.1)}}
    text = page.fill(TEMPLATE, shown, Results(files=files))
    assert "| 2.0–4.0× | 33% |" in text
    assert "## Toy\n\nOne.\n\nTwo.\n\n|  | fast | slow | mask |" in text


def test_the_page_says_what_ran_on_another_machine(tmp_path):
    results.save(tmp_path, Results(False, {"a": {"loss": loss_result(0.004)}, "b": {"mask": loss_result(0.004)}}))
    results.save(tmp_path, Results(False, {"c": {"head": loss_result(0.004, machine="a GPU")}}))
    shown = {"a": Section("One", "", 1), "b": Section("Two", "", 2), "c": Section("Two", "", 3)}
    lines = page.fill(TEMPLATE, shown, results.read(tmp_path)).splitlines()
    assert [line for line in lines if line.startswith("Measured")] == ["Measured on a CPU.", "Measured on a GPU: head."]


@pytest.mark.parametrize("path", [page.README, page.DOCS / page.PAGE], ids=lambda path: path.name)
def test_the_published_pages_show_the_published_results(path):
    published = results.read(page.DOCS)
    shown, text = page.shown_in(page.DOCS, published), path.read_text(encoding="utf-8")
    assert all((page.ROOT / "benchmarks" / f"{file}.py").exists() for file in published.files)
    assert page.fill(text, shown, published) == text, "run python -m benchmarks.harness.page"
