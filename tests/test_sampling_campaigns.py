"""Samplers under the driver: the examples, early rejection, resuming, and real targets."""

import signal
from unittest.mock import Mock

import numpy as np
import pytest
import xarray as xr

import sigmatune as api
from sigmatune import InputError
from sigmatune._support.resources import get_resource_path
from sigmatune.campaign.array_files import read_arrays
from sigmatune.campaign.training import write_training_features
from sigmatune.inference.likelihoods import correlation as correlation_module
from sigmatune.model import Run, load_model
from sigmatune.observations.specs import ObservationSpec
from support import commands
from support.commands import run_sigmatune, wait_until

SMALL_TRAINING_SET = {"long.length": 520, "likelihood.samples": 500, "likelihood.epochs": 24}


def run_example(name, campaign, **overrides):
    """Run the example `name` with `overrides` in the directory `campaign`."""
    return api.run(get_resource_path("examples") / name, campaign, overrides=overrides)


def contains_truth(result, truth):
    """Return whether the estimate in `result` is within 3.5 sd of `truth`."""
    return (np.abs(result.estimate - truth) < 3.5 * result.sd).all()


def test_correlation_likelihood_identifies_parameters_that_means_cannot(tmp_path):
    correlation = run_example(
        "lorenz63-cil", tmp_path / "correlation", **SMALL_TRAINING_SET, **{"budget.steps": 5000}
    )
    assert contains_truth(correlation, [10, 28, 8 / 3])
    assert "pass the chi-square check" in correlation.verdict
    short_run = {"long.length": 120, "budget.steps": 1000}
    means = run_example("lorenz63-summary", tmp_path / "means", **short_run)
    assert (means.draws[500:].std(("step", "chain")) > 3 * correlation.sd).any()
    assert "have not converged" in run_sigmatune("status", tmp_path / "means")
    assert "R-hat" in run_sigmatune("status", tmp_path / "correlation")
    assert means.sd.isnull().all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_early_rejection_preserves_the_draws_and_ess_matches_arviz(tmp_path):
    import arviz

    overrides = {"long.length": 220, "budget.steps": 200}
    early = run_example("lorenz63-summary", tmp_path / "early", **overrides)
    complete = run_example(
        "lorenz63-summary", tmp_path / "complete", **overrides, **{"method.early_rejection": False}
    )
    assert early.draws.equals(complete.draws)
    assert np.isinf(early.cost).sum() > 100 > np.isinf(complete.cost).sum()
    assert "Early rejection saved" in early.verdict
    ess = arviz.ess(api.open_chains(tmp_path / "early"))
    assert api.status(tmp_path / "early")["sampling"]["ess"]["rho"] == pytest.approx(ess.rho)


def test_filter_likelihood_recovers_parameters_from_a_noisy_trajectory(tmp_path):
    overrides = {"long.length": 24, "likelihood.samples": 40, "method.name": "la-mcmc"}
    result = run_example("lorenz63-filter", tmp_path / "out", **overrides, **{"budget.steps": 4000})
    assert contains_truth(result, [10, 28, 8 / 3])
    assert (result.sd < 0.5).all()
    assert "of the size that it expects" in result.verdict
    overrides |= {"budget.steps": 1, "parameters.rho": {"start": 22, "upper": 23}}
    assert (
        "raise likelihood.model_error"
        in run_example("lorenz63-filter", tmp_path / "x", **overrides).verdict
    )


def test_eppes_recovers_the_closure_of_the_fast_scale(tmp_path):
    result = run_example("lorenz96-eppes", tmp_path / "out", **{"budget.steps": 200})
    observe = [
        ObservationSpec(variable="X"),
        ObservationSpec(variable="XX"),
        *(ObservationSpec(variable=v) for v in ("Y", "XY")),
    ]
    (truth,) = load_model({"adapter": "lorenz96"}).simulate([Run({}, 110, 10, observe, 0)])
    x, xx, y, xy = (series.values.item() for series in truth.observed.values())
    slope = 10 * (xy - x * y) / (xx - x * x)  # of the coupling h c Y on X
    assert result.estimate.values == pytest.approx([10 * y - slope * x, 3 * slope], abs=0.1)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        ("lorenz63-stochastic", {"long.length": 120, "likelihood.samples": 100}),
        ("chua7-noisy", {"long.length": 500, "likelihood.samples": 100}),
        ("kuramoto-sivashinsky", {"likelihood.samples": 32, "likelihood.members": 4}),
        ("turing", {"likelihood.samples": 10, "likelihood.members": 10}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_resume_with_a_larger_budget_matches_an_uninterrupted_chain(tmp_path, name, overrides):
    overrides = overrides | {"likelihood.epochs": 10, "likelihood.radii": 4}
    run_example(name, tmp_path / "resumed", **overrides, **{"budget.steps": 200})
    resumed = api.resume(tmp_path / "resumed", overrides={"budget.steps": 400})
    uninterrupted = run_example(
        name, tmp_path / "uninterrupted", **overrides, **{"budget.steps": 400}
    )
    assert resumed.draws.equals(uninterrupted.draws)
    assert np.isfinite(uninterrupted.cost).mean() > 0.8


def test_resume_trains_the_correlation_likelihood_only_without_stored_features(
    tmp_path, monkeypatch
):
    overrides = {"long.length": 120, "likelihood.samples": 100, "likelihood.epochs": 10}
    overrides |= {"likelihood.radii": 4, "method.name": "am", "budget.steps": 1}
    run_example("lorenz63-cil", tmp_path, **overrides)
    training_file = tmp_path / "training.nc"
    expected = read_arrays(training_file)["features"]
    combinations = Mock(wraps=correlation_module.combinations)  # of the training epochs
    monkeypatch.setattr(correlation_module, "combinations", combinations)
    api.resume(tmp_path, overrides={"budget.steps": 2})
    assert combinations.call_count == 0
    training_file.write_bytes(training_file.read_bytes()[:-100])
    api.resume(tmp_path, overrides={"budget.steps": 3})
    assert combinations.call_count == 1
    write_training_features(training_file, "other inputs", np.zeros((45, 4)))
    api.resume(tmp_path, overrides={"budget.steps": 4})
    assert np.array_equal(read_arrays(training_file)["features"], expected)


def test_la_mcmc_reuses_uki_runs_within_its_budget(tmp_path):
    overrides = {"method.schedule": "auto", "parameters.rho.start": 30, "parameters.sigma.start": 9}
    file = api.init("lorenz63", tmp_path)
    file.write_text(file.read_text().replace("[short]\nlength = 0.01", ""))
    overrides |= {"parameters.beta.start": 3, "truth.windows": 100, "long.length": 2020}
    uki = api.run(file, tmp_path / "uki", overrides=overrides)
    overrides |= {"method.name": "la-mcmc", "budget.long_runs": 60, "budget.steps": 6000}
    result = api.run(file, tmp_path / "out", overrides=overrides, reuse=tmp_path / "uki")
    assert (result.long_runs, result.stop_reason) == (60, "converged")
    assert contains_truth(result, [10, 28, 8 / 3])
    assert (np.abs(np.log2(result.sd / uki.sd)) < 1).all()


INLINE_MODEL = """
import numpy as np

def run(parameters, length, seed):
    return {"y": np.random.default_rng(seed).normal(parameters["a"], 1, round(length))}
"""


def test_correlation_likelihood_reads_its_target_series_from_a_file(tmp_path):
    (tmp_path / "model.py").write_text(INLINE_MODEL)
    series = np.random.default_rng(0).normal(3, 1, 4000)
    xr.Dataset({"y": ("time", series)}, {"time": np.arange(4000.0)}).to_netcdf(tmp_path / "y.nc")
    (tmp_path / "experiment.toml").write_text(
        """
        model = { adapter = "python-inline", file = "model.py" }
        parameters.a = { start = 3.5, lower = 3 }
        observe = { variable = "y", target.file = "y.nc" }
        long.length = 200
        likelihood = { name = "correlation", samples = 200, radii = 4 }
        method.name = "dram"
        budget = { steps = 400, long_runs = 9999 }
        """
    )
    assert 3 < api.run(tmp_path, tmp_path / "out").estimate.item() < 3.4
    with pytest.raises(InputError, match="has 4000 records, and needs 8 times"):
        api.run(tmp_path, tmp_path / "x", overrides={"long.length": 600, "likelihood.samples": 600})


def test_in_process_campaign_resumes_to_the_same_chain_after_sigkill(tmp_path):
    settings = ["long.length=70", "budget.steps=100000", "budget.rounds=1000000"]
    arguments = [
        "run",
        get_resource_path("examples") / "lorenz63-summary",
        *(f"--set={s}" for s in settings),
    ]
    driver = commands.start_sigmatune(*arguments, "--out", tmp_path / "out")
    wait_until(
        lambda: (tmp_path / "out/checkpoints").exists() and api.status(tmp_path / "out")["sampling"]
    )
    driver.kill()
    driver.communicate()
    steps = api.status(tmp_path / "out")["sampling"]["steps"] + 50
    resumed = api.resume(tmp_path / "out", overrides={"budget.steps": steps})
    uninterrupted = run_example(
        "lorenz63-summary", tmp_path / "uninterrupted", **{"long.length": 70, "budget.steps": steps}
    )
    assert resumed.draws.equals(uninterrupted.draws)
    assert len(list(tmp_path.glob("uninterrupted/runs/*"))) < 10


def test_slurm_campaign_resumes_to_the_same_chain_after_sigkill(tmp_path, slurm):
    file = commands.write_toy_experiment(tmp_path, short=False, rounds=100)
    settings = ["method.name=am", "method.chains=3", "likelihood.parts=2", "budget.steps=3"]
    arguments = ["run", file, *(f"--set={setting}" for setting in settings), "--out"]
    on_slurm = [*arguments, tmp_path / "out", "--site", slurm.write_site(tmp_path)]
    for started in (4, 11):
        driver = commands.start_sigmatune(*on_slurm, cluster=slurm)
        wait_until(lambda count=started: len(commands.list_members(file, "started")) > count)
        driver.send_signal(signal.SIGKILL)
        driver.communicate()
    run_sigmatune(*on_slurm, cluster=slurm)
    finished = commands.list_members(file, "finished")
    assert len(finished) == len(set(finished))
    run_sigmatune(*arguments, tmp_path / "uninterrupted")
    resumed, uninterrupted = (
        api.open_campaign(tmp_path / name) for name in ("out", "uninterrupted")
    )
    assert resumed.draws.equals(uninterrupted.draws)
    assert resumed.cost.equals(uninterrupted.cost)


@pytest.mark.parametrize(
    ("name", "overrides", "expected_message"),
    [
        ("lorenz63-cil", {"method.name": "uki"}, "likelihood: it is for MCMC"),
        ("lorenz63-cil", {"likelihood.samples": 999}, "do not divide by 999"),
        ("lorenz63-cil", {"likelihood.members": 3}, "a multiple of likelihood.members"),
        ("lorenz63-cil", {"likelihood.parts": 2}, "needs `gaussian`"),
        ("lorenz63-cil", {"likelihood.samples": 10**6}, "the limit is"),
        ("lorenz63-cil", {"likelihood.name": "filter"}, "needs the `noise`"),
        ("lorenz63-filter", {"observe.1.variable": "zz"}, "'zz': the filter can only"),
        ("held-suarez-demo", {"method.name": "am", "likelihood.name": "filter"}, "small systems"),
    ],
    ids=str,
)
def test_run_reports_incompatible_likelihood_settings(tmp_path, name, overrides, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_example(name, tmp_path / "out", **overrides)
