"""Reproduce figures 2 to 6 of the multi-time UKI paper, with its transforms and schedules.

    python reproduce.py [TRUNCATION LEVELS]

The figures are written beside this file. The Held-Suarez grid is T42 with 30 levels unless given.
"""

import shutil
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np

from sigmatune._support.names import LONG, SHORT
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.runner import open_runner, prepare_site
from sigmatune.driver.truth import generate_target
from sigmatune.execution.sites import Site
from sigmatune.inference.covariance import Covariance
from sigmatune.inference.kalman.schedules import FixedSchedule
from sigmatune.inference.kalman.uki import SigmaPointDesign
from sigmatune.inference.method import NoUsableRunsError, Proposal
from sigmatune.observations.vectors import flatten_observations
from sigmatune.problem.calibrator import Calibrator
from sigmatune.problem.loading import load_experiment
from sigmatune.problem.objective import build_problem

OUTPUT_DIRECTORY = Path(__file__).parent
LINE_STYLES = {"ergodic": "-", "alternating": "-."}


@dataclass
class UnboundedSpace:
    """The paper's coordinates, whose transforms take absolute values."""

    start: np.ndarray
    sd: float
    to_constrained: Callable[[np.ndarray], np.ndarray]

    def to_unconstrained(self, point):
        """Return `point`, since the start is given in these coordinates."""
        return point

    def get_scales(self, point):
        return np.full(len(point), self.sd)

    def get_step_bounds(self, point):
        return -np.inf, np.inf

    def round_integers(self, values):
        """Return `values`, since the paper has no integer parameter."""
        return values


def apply_equation_14(theta):
    """Map the paper's coordinates `theta` (..., 4) to 1/ka, 1/ks, delta_T_y and delta_theta_z."""
    a, s, *contrasts = np.abs(theta).T
    return np.transpose([1 + a, (1 + s + a * s) / (1 + a), *contrasts])


def estimate_window_covariance(windows):
    """Return the covariance of one row of `windows` (window, output), regularized if singular."""
    window_count, output_count = windows.shape
    if output_count >= window_count:
        return Covariance.from_windows(windows).scale_variance(window_count)
    min_sd = 1e-6 * windows.std(0)
    eigenvalues, eigenvectors = np.linalg.eigh(np.cov((windows / min_sd).T))
    return Covariance(min_sd, eigenvectors.T, np.abs(eigenvalues))


@contextmanager
def open_twin_experiment(name, overrides):
    """Yield an evaluator of the example `name` with `overrides`, after running its truth."""
    experiment = load_experiment(OUTPUT_DIRECTORY.parent / name, {"truth.windows": 10} | overrides)
    site = prepare_site(Site.load("local"), experiment, CancellationToken())
    with TemporaryDirectory() as directory, open_runner(Path(directory), site) as runner:
        yield Evaluator(experiment, generate_target(experiment, runner), runner)


def run_schedule(evaluator, space, schedule, short_sd, iteration_count):
    """Run `iteration_count` long iterations of UKI with `schedule` on `evaluator`, in `space`.

    `short_sd` is the noise of short runs in the outputs' units. Return the initial estimate and
    that after each long iteration, as (iteration, parameter).
    """
    problem = build_problem(evaluator.experiment, evaluator.target)
    long_target = evaluator.target.observations[LONG]
    covariance = estimate_window_covariance(flatten_observations(long_target, long_target))
    problem = replace(
        problem,
        space=space,
        error_model=SimpleNamespace(covariance=covariance),  # all that a fixed schedule reads
        short_observation_indices=0 * problem.short_observation_indices,
    )
    relative_short_sd = short_sd / problem.compute_short_rms(problem.short_target)[0]
    method = FixedSchedule(problem, SigmaPointDesign(), schedule, 1, "prior", relative_short_sd)
    calibrator = Calibrator(method, method.create_state(space.start), lambda _: None)
    path = [calibrator.result.estimate]
    while len(path) <= iteration_count:
        proposal = calibrator.ask()
        results = evaluator.evaluate(proposal, calibrator.round_count + 1, "round")
        shutil.rmtree(evaluator.runner.directory / "members/round", ignore_errors=True)
        try:
            calibrator.tell(results.method_outputs)
        except NoUsableRunsError:
            break
        if proposal.configuration == LONG:
            path.append(calibrator.result.estimate)
    return np.array(path)


def count_iterations(path, truth, tolerance):
    """Return the first row of `path` within the relative `tolerance` of `truth`, or infinity."""
    return min(np.flatnonzero(np.abs(path / truth - 1).max(1) < tolerance), default=np.inf)


def plot_paths(paths, truth, file):
    """Plot each schedule's estimates in `paths`, and the values of `truth`, to `file`."""
    figure, axis = plt.subplots(figsize=(6, 4), layout="constrained")
    for i, (name, value) in enumerate(truth.items()):
        axis.axhline(value, color=f"C{i}", linestyle="--", linewidth=0.8)
        for schedule, path in paths.items():
            axis.plot(path[:, i], LINE_STYLES[schedule], color=f"C{i}", label=f"{name}, {schedule}")
    axis.set(xlabel="long iterations", ylabel="value")
    figure.legend(fontsize="x-small", loc="outside right upper")
    figure.savefig(OUTPUT_DIRECTORY / file, dpi=80)


def plot_short_trajectories():
    """Draw figure 2: Lorenz '63 for 0.1 time units, with perturbed parameters."""
    experiment = load_experiment(OUTPUT_DIRECTORY.parent / "lorenz63")
    truth, random = experiment.truth.parameters, np.random.default_rng(0)
    axis = plt.figure(figsize=(5, 4), layout="constrained").add_subplot(projection="3d")
    for _ in range(12):
        parameters = {name: value + random.uniform(-0.7, 0.7) for name, value in truth.items()}
        run = experiment.configurations[LONG].build_run(parameters, 0, [-5.0, -7.0, 20.0])
        run = replace(run, length=0.1, discard=0, windows=10, keep_states=True)
        axis.plot(*np.transpose([run.start, *experiment.adapter.simulate([run])[0].states]))
    axis.set(xlabel="x", ylabel="y", zlabel="z", title="0.1 time units, parameters within 0.7")
    axis.figure.savefig(OUTPUT_DIRECTORY / "figure-2.png", dpi=80)


def plot_loss_surfaces():
    """Draw figures 3 and 4: the loss of long and short Lorenz '96 runs over F and c."""
    forcing, ratio = np.meshgrid(np.linspace(9, 11, 13), np.linspace(8, 12, 13))
    points = np.column_stack(
        [forcing.ravel(), 0 * ratio.ravel() + 1, ratio.ravel(), 0 * ratio.ravel() + 10]
    )
    with open_twin_experiment("lorenz96", {"short.states": 1, "long.length": 25}) as evaluator:
        for number, configuration in ((3, LONG), (4, SHORT)):
            outputs = evaluator.evaluate(Proposal(configuration, points), 1, "").method_outputs
            target = evaluator.target.observations[configuration]
            error = outputs[:, 0] - flatten_observations(target, target).mean(0)
            loss = np.sqrt(np.mean(error**2, axis=1)).reshape(forcing.shape)
            figure, axis = plt.subplots(figsize=(5, 4), layout="constrained")
            figure.colorbar(axis.pcolormesh(forcing, ratio, loss), label="root mean square error")
            axis.set(xlabel="F", ylabel="c", title=f"Lorenz '96, {configuration} runs")
            figure.savefig(OUTPUT_DIRECTORY / f"figure-{number}.png", dpi=80)


def plot_lorenz63_calibration():
    """Draw figure 5, and print the iterations that 40 seeds need to reach 5%."""
    counts = {schedule: [] for schedule in LINE_STYLES}
    for seed in range(40, 0, -1):
        with open_twin_experiment("lorenz63", {"seed": seed, "short.states": 1}) as evaluator:
            truth = evaluator.experiment.truth.parameters
            space = UnboundedSpace(np.full(3, 5.0), np.sqrt(2), np.abs)
            paths = {name: run_schedule(evaluator, space, name, 0.01, 20) for name in LINE_STYLES}
        for schedule, path in paths.items():
            counts[schedule].append(count_iterations(path, [*truth.values()], 0.05))
    for schedule, seed_counts in counts.items():
        failure_count = np.isinf(seed_counts).sum()
        print(
            f"Lorenz '63, {schedule}: median {np.median(seed_counts)}, {failure_count} of 40 failed"
        )
    plot_paths({schedule: path[:11] for schedule, path in paths.items()}, truth, "figure-5.png")


def plot_held_suarez_calibration(truncation, levels):
    """Draw figure 6 at `truncation` and `levels`, and print the iterations to 5% and 1%."""
    model = {"adapter": "held-suarez", "truncation": truncation, "levels": levels}
    with open_twin_experiment("held-suarez-paper", {"model": model}) as evaluator:
        truth = evaluator.experiment.truth.parameters
        space = UnboundedSpace(np.array([1, 1.5, 20, 20]), 1, apply_equation_14)
        paths = {name: run_schedule(evaluator, space, name, 0.025, 10) for name in LINE_STYLES}
    for schedule, path in paths.items():
        counts = [
            count_iterations(path, [*truth.values()], tolerance) for tolerance in (0.05, 0.01)
        ]
        print(f"Held-Suarez, {schedule}: to 5% and 1% in {counts}, ending at {path[-1].round(2)}")
    plot_paths(paths, truth, "figure-6.png")


if __name__ == "__main__":
    plot_short_trajectories()
    plot_loss_surfaces()
    plot_lorenz63_calibration()
    plot_held_suarez_calibration(*map(int, sys.argv[1:] or (42, 30)))
