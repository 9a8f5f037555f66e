"""The harness of benchmarks/, on toy contenders and made-up results."""

import importlib
from functools import partial

import pytest
import torch

from benchmarks.harness import contest, machine, page, results, verdicts
from benchmarks.harness.contest import Case, Contender, floor, ours, rival
from benchmarks.harness.results import OURS, Figures, Result, Results
from benchmarks.harness.section import Headline, Section, Target, counted, memory_share, speed_over, time_over

REGIONS = "gains", "headlines", "sections", "targets"
TEMPLATE = "".join(f"<!-- generated: {name} -->\n<!-- end -->\n" for name in REGIONS)


@pytest.fixture
def run(benchmark):
    """pytest-benchmark turns itself off beside xdist, and toy figures have no place in the suite's summary."""
    timed = []
    benchmark.disabled, benchmark._add_stats = False, timed.append

    def run(*others, **options):
        inputs, check = (torch.arange(8.0, device=machine.DEVICE),), partial(contest.assert_near, tolerance=1e-6)
        case = Case(inputs, [ours(lambda x: 2 * x), *others], check, **options)
        return contest.run(benchmark, "toy", case, least_calls=3, seconds=0)

    run.timed = timed
    return run


def loss_result(compiled_seconds, floor_seconds=0.001):
    figures = {
        OURS: Figures("ours", 0.002, 0.00004, 0.0019, 5, 3_000_000),
        "compiled": Figures("rival", compiled_seconds, 0.04 * compiled_seconds, compiled_seconds, 3, 9_000_000),
        "verl": Figures("rival", note="verl is not installed"),
        "floor: one pass": Figures("floor", floor_seconds, 0, floor_seconds, 5),
    }
    return Result(figures, {"products": 3})


def judged(target, result, quick=False):
    table = verdicts.every_target(
        {"toy": Section("Toy", "", 1, [target])}, Results("", quick, {"toy": {"loss": result}})
    )
    return table.splitlines()[2].split(" | ", 2)[2]


@pytest.mark.parametrize("small_inputs", [None, (torch.ones(1),)])
def test_only_rivals_that_agree_get_a_figure(run, small_inputs):
    others = rival("right", lambda x: x + x), rival("wrong", lambda x: 3 * x), floor("floor", torch.clone)
    result = run(*others, small_inputs=small_inputs)
    assert {name: row.calls for name, row in result.figures.items()} == {OURS: 3, "right": 3, "wrong": 0, "floor": 3}
    assert result.figures["wrong"].failed
    assert result.figures["wrong"].note.startswith("disagrees: relative error 0.5")
    assert result.fastest("") is None, "the one that failed might have been the fastest"


def test_each_contender_is_a_benchmark_of_pytest_benchmark(run):
    result = run(rival("right", lambda x: x + x))
    assert [(row.group, row.name, row.fullname.rpartition("::")[2], row.extra_info["role"]) for row in run.timed] == [
        ("toy", OURS, OURS, "ours"),
        ("toy", "right", "right", "rival"),
    ]
    assert [(row["median"], row["iqr"]) for row in run.timed] == [(f.seconds, f.iqr) for f in result.figures.values()]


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


@pytest.mark.parametrize(
    ("result", "quick", "ending"),
    [
        (loss_result(0.012), False, "6.00× ±3% | met |"),
        (loss_result(0.008), False, "4.00× ±3% | met; **aim missed** |"),
        (loss_result(0.005), False, "2.50× ±3% | **missed** |"),
        (loss_result(0.012), True, "6.00× ±3% | a quick run |"),
        (Result(note="it needs a GPU"), False, " | not measured |"),
    ],
)
def test_targets_are_judged_by_the_results(result, quick, ending):
    target = Target("loss", speed_over("compiled"), at_least=3, aim=5)
    assert judged(target, result, quick) == f"at least 3×, aim 5× | {ending}"


def test_upper_bounds():
    result = loss_result(0.012)
    assert judged(Target("loss", memory_share("compiled"), at_most=25), result) == "at most 25% | 33.3% | **missed** |"
    assert judged(Target("loss", counted("products"), at_most=3), result) == "at most 3 | 3.00 | met |"


def test_a_floor_that_is_beaten_meets_no_target():
    target, beaten = Target("loss", time_over("floor: one pass"), at_most=2), loss_result(0.012, floor_seconds=0.003)
    assert judged(target, loss_result(0.012)) == "at most 2× | 2.00× ±1% | met |"
    assert judged(target, beaten) == "at most 2× |  | not measured |"
    text = page.fill(TEMPLATE, {"toy": Section("Toy", "", 1)}, Results(files={"toy": {"loss": beaten}}))
    assert "**beaten, so no floor**" in text


def test_the_page_is_built_from_several_runs_on_one_machine(tmp_path):
    skipped = Result(note="it needs a GPU")
    results.save(tmp_path, Results("a CPU", False, {"toy": {"loss": loss_result(0.004), "head": skipped}}))
    results.save(tmp_path, Results("a CPU", False, {"toy": {"loss": loss_result(0.012)}}))
    assert results.can_join(tmp_path, Results("a CPU"))
    assert not results.can_join(tmp_path, Results("a GPU"))
    assert not results.can_join(tmp_path, Results("a CPU", quick=True))

    headline = Headline(["loss", "head"], "A loss", {"verl": "verl", "compiled": "the compiler"})
    text = page.fill(TEMPLATE, {"toy": Section("The loss", "Its text.", 1, [], [headline])}, results.read(tmp_path))
    for expected in (
        "- [A loss](#the-loss) takes 17% of the time and 33% of the memory that the compiler needs.",
        "| [A loss](docs/benchmarks.md#the-loss) | the compiler | 6.0× | 33% |",
        "| rlkernels | **2.00 ms ±1%**, 3 MB |",
        "| compiled | 6.00× ±3%, 9 MB |",
        "| verl | verl is not installed |",
        "| our time over one pass | 2.00× ±1% |",
    ):
        assert expected in text


def test_a_headline_spans_its_cases_and_files_of_one_title_share_a_table():
    headline = Headline(["slow", "fast"], "A loss", {"compiled": "the compiler"})
    shown = {"a": Section("Toy", "One.", 1, [], [headline]), "b": Section("Toy", "Two.", 2)}
    files = {"a": {"fast": loss_result(0.008), "slow": loss_result(0.004)}, "b": {"mask": loss_result(0.1)}}
    text = page.fill(TEMPLATE, shown, Results(files=files))
    assert "takes 25–50% of the time" in text and "| 2.0–4.0× | 33% |" in text
    assert "## Toy\n\nOne.\n\nTwo.\n\n|  | fast | slow | mask |" in text


def test_the_page_names_every_target_that_was_not_met():
    cases = {"gpu": Result(note="it needs a GPU"), "met": loss_result(0.012), "near": loss_result(0.008)}
    cases |= {"bad": loss_result(0.005), "worse": loss_result(0.004)}
    targets = [Target(case, speed_over("compiled"), at_least=3, aim=5) for case in (*cases, "large")]
    targets.append(Target("met", speed_over("verl"), at_least=2))
    shown, measured = {"toy": Section("Toy", "", 1, targets)}, Results(files={"toy": cases})
    assert verdicts.tally(shown, measured).endswith("we met 2, **missed 2** and did not measure 3.")
    lines = verdicts.shortfalls(shown, measured).splitlines()
    assert [line for line in lines if line.startswith(("**", "| speed"))] == [
        "**Missed targets:**",
        "| speed over compiled, at least 3× | bad: **2.50× ±3%**; worse: **2.00× ±3%** |",
        "**Missed aims**, where the target itself was met:",
        "| speed over compiled, at least 5× | near: **4.00× ±3%** |",
        "**Not measured**, because it needs a GPU:",
        "| speed over compiled, at least 3× | gpu |",
        "**Not measured**, because the run left the case out:",
        "| speed over compiled, at least 3× | large |",
        "**Not measured**, because a contender gave no figure:",
        "| speed over verl, at least 2× | met |",
    ]


@pytest.mark.parametrize("path", [page.README, page.DOCS / page.PAGE], ids=lambda path: path.name)
def test_the_published_pages_show_the_published_results(path):
    published = results.read(page.DOCS)
    shown, text = page.shown_in(page.DOCS, published), path.read_text(encoding="utf-8")
    assert set(published.files) <= set(shown)
    assert page.fill(text, shown, published) == text, "run python -m benchmarks.harness.page"
