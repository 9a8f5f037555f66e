import numpy as np
import pytest

from rlkernels.diagnostics.change_point import Series, first_rise

# The bar that each of the five main signals of a trajectory report faces.
SIGNIFICANCE = 0.001
N_RUNS = 500


def start(hits, trials):
    hits = np.asarray(hits, dtype=float)
    rise = first_rise(
        {"rate": Series(hits, np.broadcast_to(np.asarray(trials, dtype=float), hits.shape))}, SIGNIFICANCE
    )
    return rise and rise.start


def false_alarms(draw, trials):
    generator = np.random.default_rng(0)
    return np.mean([start(generator.binomial(trials, draw(generator)), trials) is not None for _ in range(N_RUNS)])


@pytest.mark.parametrize("n_steps", [2, 8, 100])
@pytest.mark.parametrize(("trials", "rate"), [(6, 0.3), (64, 0.02), (1000, 0.5)])
def test_independent_noise_has_no_onset(n_steps, trials, rate):
    assert false_alarms(lambda _: np.full(n_steps, rate), trials) <= 1 / N_RUNS


@pytest.mark.parametrize(("n_steps", "bound"), [(4, 0.1), (8, 0.03), (100, 0.005)])
def test_steps_that_scatter_widely_seldom_have_one(n_steps, bound):
    # Each step has its own rate, with a mean of 10% and a standard deviation of 12 points.
    assert false_alarms(lambda generator: generator.beta(0.5, 4.5, n_steps), 64) <= bound


@pytest.mark.parametrize("true_start", [5, 50, 95])
def test_a_jump_in_noise_is_found_where_it_is(true_start):
    generator = np.random.default_rng(1)
    rates = np.where(np.arange(100) < true_start, 0.05, 0.3)
    starts = [start(generator.binomial(64, rates), 64) for _ in range(N_RUNS)]
    assert starts.count(true_start) >= 0.95 * N_RUNS


def test_a_ramp_is_found_near_its_foot_and_not_its_middle():
    generator = np.random.default_rng(2)
    rates = np.interp(np.arange(200), [100, 200], [0.02, 0.9])
    starts = [start(generator.binomial(64, rates), 64) for _ in range(100)]
    assert 100 <= np.median(starts) <= 110


@pytest.mark.parametrize(
    ("hits", "expected"),
    [
        ([0, 50, 100], 1),
        ([0, 0, 0, 0, 0, 10, 30, 60, 90, 100], 5),
        ([0, 0, 0, 0, 0, 0, 90, 20, 60, 30], 6),
        ([2, 3, 1, 2, 3, 2, 80], 6),
        ([2] * 10 + [90] + [2] * 10, None),
        ([100, 50, 0], None),
        ([0, 0, 0], None),
        ([100, 100, 100], None),
        ([100], None),
    ],
)
def test_shapes(hits, expected):
    assert start(hits, 100) == expected


def test_steps_without_observations_are_skipped():
    assert start([0, 0, 0, 40, 40], [50, 0, 0, 50, 50]) == 3
    assert start([0, 0], [0, 0]) is None
