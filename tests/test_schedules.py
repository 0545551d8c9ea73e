"""Whole calibrations of the Lorenz systems, under `auto` and the fixed schedules."""

import numpy as np
import pytest

from support.trials import (
    CHAOTIC_START,
    PROBLEMS,
    TwinTrial,
    UnreliableTrial,
    get_codes,
    get_sd,
    load_example,
    remove_short_runs,
)

TRUTH = np.array([10, 28, 8 / 3])
LONG_ONLY = remove_short_runs(load_example("lorenz63", parameters=CHAOTIC_START))


def compute_max_error(result):
    return np.abs(result.estimate / TRUTH - 1).max()


def run_calibration(table, seed=1, trial_type=TwinTrial, **method):
    """Return the number of long runs and the result."""
    with trial_type(table, seed) as trial:
        return trial.calibrate(**method)


class UnstableRegionTrial(TwinTrial):
    """The model is unstable just beyond the truth, where steps from the start overshoot to."""

    failure_count = 0

    def run_round(self, proposal, round_number):
        outputs = super().run_round(proposal, round_number)
        is_unstable = (proposal.points[:, 0] > 11) | (proposal.points[:, 1] < 27)
        outputs[is_unstable] = np.nan
        self.failure_count += is_unstable.sum()
        return outputs


def test_alternating_needs_at_most_60_percent_of_the_long_rounds_of_ergodic():
    paper = load_example("lorenz63", short__states=1, short__noise=1e-4, truth__windows=10)
    round_counts = {"ergodic": [], "alternating": []}
    for seed in range(40):
        with TwinTrial(paper, seed) as trial:
            for schedule, counts in round_counts.items():
                path = trial.iterate_results(70, schedule=schedule, process_noise="prior")
                accurate = (runs / 7 for runs, result in path if compute_max_error(result) < 0.05)
                counts.append(next(accurate, np.inf))
    medians = {schedule: np.median(counts) for schedule, counts in round_counts.items()}
    assert medians["alternating"] <= 0.6 * medians["ergodic"] < np.inf


@pytest.mark.parametrize("name", ["uki", "etki"])
@pytest.mark.parametrize("schedule", ["auto", "ergodic", "alternating", "block", "pretune"])
def test_every_schedule_converges_with_every_design(name, schedule):
    table = load_example("lorenz63", parameters=CHAOTIC_START, method__members=8)
    _, result = run_calibration(table, name=name, schedule=schedule)
    assert result.stop_reason == "converged"
    assert compute_max_error(result) < 0.05
    assert (result.covariance is not None) == (schedule == "auto")


def test_auto_makes_one_long_run_and_uses_two_start_states_for_a_perfect_model():
    start_counts = []

    class CountingTrial(TwinTrial):
        def run_round(self, proposal, round_number):
            start_counts.append(proposal.start_count or 0)
            return super().run_round(proposal, round_number)

    run_count, result = run_calibration(load_example("lorenz63"), trial_type=CountingTrial)
    assert (run_count, start_counts[0], max(start_counts)) == (1, 1, 2)
    assert compute_max_error(result) < 1e-4
    assert get_codes(result) == ["short_runs_agree", "misfit_at_noise_level"]


@pytest.mark.parametrize("table", [load_example("lorenz63"), LONG_ONLY], ids=["short", "long only"])
@pytest.mark.parametrize("seed", [1, 2, 3])
def test_auto_converges_when_a_fifth_of_the_members_fail(table, seed):
    _, result = run_calibration(table, seed, UnreliableTrial)
    assert result.stop_reason == "converged"
    assert compute_max_error(result) < 0.05


def test_auto_converges_beside_an_unstable_region():
    with UnstableRegionTrial(LONG_ONLY, 1) as trial:
        _, result = trial.calibrate()
    assert trial.failure_count
    assert compute_max_error(result) < 0.05


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_auto_reports_and_overrules_biased_short_runs(noise):
    table = load_example("lorenz63", truth__short_parameters={"rho": 33}, truth__short_noise=noise)
    _, result = run_calibration(table)
    assert (result.diagnostics[0].code, result.diagnostics[0].values) == (
        "short_runs_disagree",
        {"parameter": "rho"},
    )
    assert compute_max_error(result) < 0.05


def test_auto_reports_a_parameter_that_short_runs_do_not_identify():
    _, result = run_calibration(PROBLEMS["unseen-parameter"])
    assert get_codes(result)[0] == "short_runs_unidentifiable"


def test_auto_reports_an_active_bound_and_the_misfit_that_it_leaves():
    _, result = run_calibration(load_example("lorenz63", parameters__rho__upper=26))
    assert 25.8 < result.estimate[1] <= 26
    assert result.diagnostics[-1].values == {"parameters": ["rho"]}
    assert "misfit_at_noise_level" not in get_codes(result)


@pytest.mark.parametrize("seed", [1, 4])
def test_auto_reports_an_unidentifiable_combination(seed):
    table = load_example(
        "lorenz96-reduced",
        parameters={"F": {"start": 9, "sd": 1}, "p0": {"start": 1, "sd": 1}},
        truth={"parameters": {"F": 10}},
    )
    _, result = run_calibration(table, seed)
    assert "does not constrain a combination of" in result.diagnostics[-1].message


def test_auto_returns_the_prior_in_an_unidentifiable_direction():
    prior = {"sd": 0.3, "prior": "normal"}
    table = load_example(
        "lorenz96-reduced",
        parameters={"F": prior | {"start": 10}, "p0": prior | {"start": 0}},
        truth={"parameters": {"F": 10}},
    )
    widths = [get_sd(run_calibration(table, seed)[1]) for seed in (1, 2, 3)]
    assert np.median(widths, axis=0) == pytest.approx([0.3 / np.sqrt(2)] * 2, rel=0.1)


def test_auto_errors_are_about_one_sd_with_noisy_short_targets():
    table = load_example("lorenz63", truth__short_noise=1e-3)
    results = [run_calibration(table, seed)[1] for seed in range(5)]
    scores = [(result.estimate - TRUTH) / get_sd(result) for result in results]
    assert 0.5 < np.sqrt(np.mean(np.square(scores))) < 1.4


def test_etki_calibrates_forty_parameters_with_thirty_members():
    forcing = {f"F{k}": 2 * np.sin(0.7 * k) for k in range(1, 41)}
    table = load_example(
        "lorenz96-reduced",
        model__slow=40,
        truth={"parameters": forcing},
        parameters={name: {"start": 0, "sd": 1} for name in forcing},
        observe=[{"variable": "Xk"}],
    )
    run_count, result = run_calibration(table, name="etki", members=30)
    assert result.estimate == pytest.approx(list(forcing.values()), abs=0.01)
    assert run_count <= 30
