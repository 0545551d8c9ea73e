"""Tests that every adapter must pass, for its author to run under pytest.

class TestMyModel(AdapterContract):
    @pytest.fixture
    def experiment(self):
        return Path("tests/small-twin.toml")
"""

import threading
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import ClassVar
from unittest import SkipTest

import numpy as np

from sigmatune._support.errors import Interrupted
from sigmatune._support.names import LONG
from sigmatune._support.types import Array
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.results import require_outputs
from sigmatune.driver.runner import open_runner, prepare_site
from sigmatune.execution.sites import Site
from sigmatune.model import ExternalModel, Result, Run, load_model
from sigmatune.observations.vectors import flatten_observations
from sigmatune.problem.loading import load_experiment


class AdapterContract:
    """A subclass provides the fixture `experiment`: the path of a twin experiment of small runs."""

    site: ClassVar[str | Path] = "local"

    def test_settings_round_trip_through_their_table(self, experiment: Path) -> None:
        settings = load_experiment(experiment).adapter.settings
        assert load_model(settings.to_table()).settings == settings

    def test_run_is_reproducible_and_depends_on_seed_and_parameters(
        self, experiment: Path, tmp_path: Path
    ) -> None:
        harness = _Harness(experiment, self.site, tmp_path)
        run = harness.long_run
        changes = [{name: 1.1 * value + 0.01} for name, value in run.parameters.items()]
        perturbed_runs = [
            replace(run, parameters={**run.parameters, **change}) for change in changes
        ]
        results = harness.run_ensemble("runs", [run, run, replace(run, seed=2), *perturbed_runs])
        first, repeated, reseeded, *perturbed = map(_flatten_result, results)
        assert np.array_equal(first, repeated), "the same run gave another result"
        assert not np.array_equal(first, reseeded), "the seed has no effect"
        for change, values in zip(changes, perturbed, strict=True):
            assert not np.array_equal(first, values), f"{change} has no effect"

    def test_window_means_average_to_the_run_mean_and_save_states(
        self, experiment: Path, tmp_path: Path
    ) -> None:
        harness = _Harness(experiment, self.site, tmp_path)
        window_count = harness.experiment.truth_window_count
        saves_states = harness.experiment.adapter.saves_states
        windowed_run = replace(harness.long_run, windows=window_count, keep_states=saves_states)
        (whole,) = harness.run_ensemble("whole", [harness.long_run])
        (windowed,) = harness.run_ensemble("windowed", [windowed_run])
        window_means, run_mean = _flatten_result(windowed), _flatten_result(whole)[0]
        assert len(window_means) == window_count
        np.testing.assert_allclose(window_means.mean(0), run_mean, rtol=1e-2, atol=1e-9)
        assert len(windowed.states) == (window_count if saves_states else 0)

    def test_resumed_run_equals_uninterrupted_run(self, experiment: Path, tmp_path: Path) -> None:
        harness = _Harness(experiment, self.site, tmp_path)
        model, token, runs = harness.experiment.adapter, CancellationToken(), [harness.long_run]
        if not isinstance(model, ExternalModel):
            raise SkipTest("the model runs in process")

        def cancel_at_first_restart() -> None:
            while not token.event.wait(0.02):
                if any(map(model.progress, tmp_path.glob("members/resumed/*/*/run"))):
                    token.cancel("The test stopped it.")

        threading.Thread(target=cancel_at_first_restart, daemon=True).start()
        with suppress(Interrupted):
            harness.run_ensemble("resumed", runs, token)
        token.event.set()
        if not token.is_cancelled:
            raise SkipTest("the run left no restart before it ended")
        (resumed,) = harness.run_ensemble("resumed", runs)
        (uninterrupted,) = harness.run_ensemble("uninterrupted", runs)
        assert np.array_equal(_flatten_result(resumed), _flatten_result(uninterrupted))


class _Harness:
    """Runs the model of the twin experiment at `path` on `site`, under `directory`."""

    def __init__(self, path: Path, site: str | Path, directory: Path) -> None:
        self.experiment, self._directory = load_experiment(path), directory
        assert self.experiment.truth, "the experiment needs a [truth]"
        self._site = prepare_site(Site.load(site), self.experiment, CancellationToken())
        configuration = self.experiment.configurations[LONG]
        self.long_run = configuration.build_run(self.experiment.truth.parameters, seed=1)

    def run_ensemble(
        self, name: str, runs: Sequence[Run], token: CancellationToken | None = None
    ) -> list[Result]:
        """Return the outputs of `runs`, continuing any earlier ensemble of the same `name`."""
        with open_runner(self._directory, self._site, token) as runner:
            results = runner.run_ensemble(name, self.experiment.adapter, runs, is_long=True)
        return require_outputs(results, "A run")


def _flatten_result(result: Result) -> Array:
    return flatten_observations(result.observed, result.observed)
