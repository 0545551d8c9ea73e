"""The report's statistics, on campaigns of a linear model whose right answers are known."""

import numpy as np
import pytest

import sigmatune
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import RunTable
from sigmatune.campaign.summary import Summary
from sigmatune.problem.analysis import draw_posterior
from sigmatune.problem.field_views import list_views
from sigmatune.problem.loading import load_experiment
from sigmatune.reporting.comparison_text import (
    build_score_table,
    describe_comparison,
    describe_view,
)
from sigmatune.reporting.plots.coastlines import read_coastlines
from support import map_model
from support.synthetic_campaigns import RUN_LENGTH, build_series, read_findings, write_campaign

LATITUDES = [-60, 0, 60]  # their areas are as 1 : 2 : 1
LAYOUT = {"T": build_series([250, 300, 250], lat=LATITUDES)}
POINTS = np.array([[0, 0], [0.5, 0], [0, 0.5], [-0.5, 0], [0, -0.5], [1, 0], [1.2, 0]])
ESTIMATE = [1, 0]
ASYMMETRY, JACOBIAN = np.array([-2, 0, 2]), np.array([[2.5, 2.5, 2.5], [1, -1, 1]])


def compute_outputs(points, offset=-3):
    """Return outputs whose bias is `offset` plus an asymmetry that no parameter changes."""
    return LAYOUT["T"].values[0] + offset + ASYMMETRY + points @ JACOBIAN


def analyze_runs(tmp_path, points=POINTS, outputs=None, layout=LAYOUT, **keywords):
    outputs = compute_outputs(points) if outputs is None else outputs
    return read_findings(
        write_campaign(tmp_path / "c", layout, points, outputs, ESTIMATE, **keywords)
    )


def test_scores_are_area_weighted_and_use_the_estimate_instead_of_the_best_run(tmp_path):
    comparison = analyze_runs(tmp_path).comparison
    assert {heading: cells[0] for heading, cells in build_score_table(comparison).items()} == {
        "observation": "T",
        "units": "K",
        "RMSE, default": f"{11**0.5:.3g}",
        "RMSE, tuned": "1.50",
        "change": "-55%",
        "RMSE, irreducible": f"{2**0.5:.3g}",
        "noise": "1",
        "bias, default": "-3.00",
        "bias, tuned": "-0.500",
    }
    assert comparison.misfits == pytest.approx({"default": 11, "tuned": 2.25})
    assert comparison.observations[0].biases["irreducible"] == pytest.approx(ASYMMETRY, abs=1e-9)


def test_irreducible_bias_includes_what_only_a_parameter_beyond_its_bounds_would_remove(tmp_path):
    (observation,) = analyze_runs(
        tmp_path, outputs=compute_outputs(POINTS, -9)
    ).comparison.observations
    assert observation.biases["irreducible"] == pytest.approx(ASYMMETRY - 9 + 2 * 2.5)


def test_irreducible_bias_is_omitted_when_the_runs_differ_by_noise_alone(tmp_path):
    layout = {"T": build_series(np.zeros(50), lat=np.linspace(-80, 80, 50))}
    outputs = np.random.default_rng(0).normal(5, 1, (len(POINTS), 50))
    findings = analyze_runs(tmp_path, outputs=outputs, layout=layout)
    assert "RMSE, irreducible" not in build_score_table(findings.comparison)
    assert not findings.sensitivities.responses["T"].is_resolved.any()


def test_sensitivities_are_per_parameter_scale_and_skip_failed_runs(tmp_path):
    outputs = compute_outputs(POINTS)
    outputs[-1] = np.nan
    response = analyze_runs(tmp_path, outputs=outputs).sensitivities.responses["T"]
    assert response.jacobian == pytest.approx(JACOBIAN)  # a quarter of the range is 1
    assert response.is_resolved.all()


@pytest.mark.parametrize(
    ("index", "is_removed", "sentence", "heading"),
    [
        (0, True, "no long run at the start", "RMSE, tuned"),
        (0, False, "no full-length run at the start", "RMSE, default, shortened"),
        (5, True, "no long run at the estimate", "RMSE, nearest run"),
        (5, False, "no full-length run at the estimate", "RMSE, tuned, shortened"),
    ],
)
def test_missing_or_shortened_run_is_named_and_gives_no_change(
    tmp_path, index, is_removed, sentence, heading
):
    outputs, lengths = compute_outputs(POINTS), np.full(len(POINTS), RUN_LENGTH)
    if is_removed:
        outputs[index] = np.nan
    else:
        lengths[index] /= 4
    comparison = analyze_runs(tmp_path, outputs=outputs, lengths=lengths).comparison
    assert sentence in " ".join(describe_comparison(comparison))
    assert heading in build_score_table(comparison)
    assert "change" not in build_score_table(comparison)


def test_full_length_run_is_preferred_to_a_later_shortened_one(tmp_path):
    points = np.vstack([POINTS, POINTS])
    lengths = np.repeat([RUN_LENGTH, RUN_LENGTH / 2], len(POINTS))
    assert analyze_runs(tmp_path, points, lengths=lengths).comparison.is_exact


@pytest.mark.parametrize(
    ("axes", "titles"),
    [
        ({"lev": [500]}, ["T, lev 500"]),
        ({"season": [1, 3]}, ["T, DJF", "T, JJA"]),
        ({"lev": range(100, 700, 100)}, ["T, zonal mean", "T, mean over levels"]),
    ],
)
def test_views_slice_short_axes_and_average_long_ones_over_the_data(tmp_path, axes, titles):
    target = np.zeros((*map(len, axes.values()), 3, 2))
    target[..., 0, 0] = np.nan
    layout = {"T": build_series(target, **axes, lat=LATITUDES, lon=[0, 180])}
    outputs = np.full((len(POINTS), layout["T"].size), 2.0)
    views = list_views(
        analyze_runs(tmp_path, outputs=outputs, layout=layout).comparison.observations[0]
    )
    assert [*map(describe_view, views)] == titles
    for view in views:
        assert np.isnan(view.biases["tuned"]).sum() == ("lon" in view.coords)
        assert view.compute_rmse("tuned") == pytest.approx(2)


def test_design_names_its_best_run_and_ranks_parameters_by_their_share_of_variance(tmp_path):
    points = np.vstack([[0, 0], ESTIMATE, np.random.default_rng(0).uniform(-2, 2, (14, 2))])
    findings = analyze_runs(tmp_path, points, method={"name": "design"})
    assert "RMSE, best run" in build_score_table(findings.comparison)
    assert findings.emulator.validations["T"].skill > 0.99
    variances = (np.ptp(points, axis=0) * [2.5, 1]) ** 2
    totals = findings.emulator.sobol_indices.total.sel(observation="T").values
    assert totals == pytest.approx(variances / variances.sum(), abs=0.02)


def test_history_matching_gives_a_region_and_tunings_instead_of_a_posterior(tmp_path):
    overrides = {"method.name": "history-matching", "budget.long_runs": 9}
    sigmatune.run(
        map_model.write_experiment(tmp_path),
        tmp_path / "out",
        overrides=overrides | {"method.members": 8},
    )
    findings = read_findings(tmp_path / "out")
    assert findings.posterior.kind == "region"
    assert len(findings.tunings) == 10


def test_gaussian_approximation_of_the_posterior_stays_within_the_bounds(tmp_path):
    campaign = Campaign(
        write_campaign(tmp_path / "c", LAYOUT, POINTS, compute_outputs(POINTS), [0] * 2)
    )
    summary = Summary(estimate={"p0": 1.9, "p1": 0}, sd={"p0": 1, "p1": 1})
    summary.correlation = [[1, 0], [0, 1]]
    space = load_experiment(campaign.experiment_file).space
    posterior = draw_posterior(campaign, summary, RunTable(), space)
    assert posterior.kind == "gaussian"
    assert 1.99 < np.abs(posterior.draws).max() <= 2


def test_coastlines_pass_known_capes_and_have_no_seam_through_asia():
    vertices = read_coastlines()
    for cape in [(20.0, -34.8), (-80.5, 25.2), (142.5, -10.7)]:  # Agulhas, Sable, York
        assert np.nanmin(np.linalg.norm(vertices - cape, axis=1)) < 1
    steps = np.diff(vertices, axis=0)
    assert not ((steps[:, 0] == 0) & (np.abs(steps[:, 1]) > 3)).any()


def test_log_scale_parameter_is_regressed_in_its_logarithm(tmp_path):
    parameters = {"p0": {"start": 10, "lower": 1, "upper": 1e4}}
    points = np.geomspace(1, 1e4, 5)[:, None]
    layout = {"x": build_series(5)}
    out = write_campaign(
        tmp_path / "out", layout, points, np.log10(points), [10], parameters=parameters
    )
    findings = read_findings(out)
    assert np.exp(findings.sensitivities.steps.sizes) == pytest.approx(10)
    assert findings.sensitivities.responses["x"].jacobian == pytest.approx(1)
    (observation,) = findings.comparison.observations
    assert observation.biases["irreducible"] == pytest.approx(-1)  # at the upper bound


def test_observation_of_pure_noise_does_not_affect_the_ranking(tmp_path):
    random = np.random.default_rng(0)
    points = random.uniform(-2, 2, (24, 4))
    outputs = np.column_stack([points @ [0.2, 2, 0.05, 1], random.normal(size=(24, 2))])
    layout = {label: build_series(0) for label in ("signal", "noise", "more noise")}
    out = write_campaign(
        tmp_path / "out", layout, points, outputs, points[0], method={"name": "design"}
    )
    indices = read_findings(out).emulator.sobol_indices
    assert indices.parameter.values.tolist() == ["p1", "p3", "p0", "p2"]
