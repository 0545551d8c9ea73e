"""Outside methods. Each works in the unit box, and reports its answer after every round."""

from dataclasses import dataclass, field

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import least_squares, lsq_linear, minimize
from scipy.special import chdtri
from scipy.stats.qmc import LatinHypercube
lazy import dfols
lazy from iterative_ensemble_smoother import ESMDA

from suite.problem import RUN_VARIANCE, Array, Function, Problem


@dataclass
class Trial:
    """The runs and answers of one method on one problem instance."""

    problem: Problem
    generator: np.random.Generator
    run_count: int = 0
    answers: list[tuple[int, Array]] = field(default_factory=list)
    """The cumulative run count and the answer in physical units, after each round."""
    stop_reason: str = "budget"
    sd: Array | None = None
    """In physical units."""
    codes: list[str] = field(default_factory=list)
    """Those of the verdict's diagnostics."""

    @property
    def start(self) -> Array:
        return self.problem.convert_to_unit(self.problem.start)

    @property
    def remaining_runs(self) -> int:
        return self.problem.run_budget - self.run_count

    def run_batch(self, points: Array) -> Array:
        """Return the noisy residuals at rows of unit-box points. A crashed run's row is NaN."""
        values = map(self.problem.convert_to_physical, np.clip(points, 0, 1))
        outputs = np.array([self.problem.simulate(row, self.generator) for row in values])
        self.run_count += len(points)
        return outputs - self.problem.target

    def record_answer(self, point: Array) -> None:
        """End a round."""
        values = self.problem.convert_to_physical(np.clip(point, 0, 1))
        self.answers.append((self.run_count, values))


class SequentialObjective:
    """For solvers that request one run at a time. The first N + 1 runs count as one round.

    The answer is the run with the lowest noisy misfit, which is what these solvers return. A crash
    returns twice the residual of the first run, since they have no handling of failed runs.
    """

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.best_misfit, self.best_point = np.inf, trial.start
        self.crash_residual: Array | None = None

    def __call__(self, point: Array) -> Array:
        (residual,) = self.trial.run_batch(point[None])
        if self.crash_residual is None:
            self.crash_residual = 2 * residual
        if np.isnan(residual).any():
            residual = self.crash_residual
        if residual @ residual < self.best_misfit:
            self.best_misfit, self.best_point = residual @ residual, point.copy()
        if self.trial.run_count > len(point):
            self.trial.record_answer(self.best_point)
        return residual


def run_dfols(trial: Trial) -> None:
    """Run DFO-LS with noise handling and an initial radius of 0.3, its best of three settings."""
    count = trial.problem.parameter_count
    solution = dfols.solve(
        SequentialObjective(trial),
        trial.start,
        bounds=(np.zeros(count), np.ones(count)),
        scaling_within_bounds=True,
        rhobeg=0.3,
        maxfun=trial.remaining_runs,
        objfun_has_noise=True,
        do_logging=False,
    )
    if trial.remaining_runs:
        trial.stop_reason = "converged" if solution.flag == solution.EXIT_SUCCESS else "stalled"


def run_esmda(trial: Trial) -> None:
    """Run five assimilations of 4(N + 1) members, from a normal prior with sd 0.25 at the start."""
    count, output_count = trial.problem.parameter_count, len(trial.problem.target)
    smoother = ESMDA(np.ones(output_count), np.zeros(output_count), alpha=5, seed=trial.generator)
    members = np.clip(trial.generator.normal(trial.start, 0.25, (4 * (count + 1), count)), 0, 1)
    for _ in range(smoother.num_assimilations()):
        residuals = trial.run_batch(members)
        finished = np.isfinite(residuals).all(1)
        if finished.sum() < 2:
            break
        smoother.prepare_assimilation(Y=residuals[finished].T)
        members = np.clip(smoother.assimilate_batch(X=members[finished].T).T, 0, 1)
        trial.record_answer(members.mean(0))
    trial.stop_reason = "schedule"
    trial.sd = np.std([*map(trial.problem.convert_to_physical, members)], axis=0, ddof=1)


def run_levenberg_marquardt(trial: Trial) -> None:
    """Run a candidate and N one-sided differences of 10% of the range in each round.

    The damping starts at a prior sd of one range. It stops when the predicted gain is below the
    median of chi-square with N degrees of freedom, or after four consecutive rejected steps.
    """
    count = trial.problem.parameter_count
    candidate = center = trial.start
    misfit, damping, rejection_count = np.inf, 1.0, 0
    jacobian = np.zeros((len(trial.problem.target), count))
    signs = np.ones(count)
    while trial.remaining_runs > count:
        offsets = 0.1 * np.where(abs(candidate + 0.1 * signs - 0.5) > 0.5, -signs, signs)
        residuals = trial.run_batch(np.vstack([candidate, candidate + np.diag(offsets)]))
        if residuals[0] @ residuals[0] < misfit + 2 * np.sqrt(misfit):  # allows for noise
            center, residual = candidate, residuals[0]
            misfit, damping, rejection_count = residual @ residual, max(1, damping / 5), 0
            finished = np.isfinite(residuals[1:]).all(1)
            jacobian[:, finished] = ((residuals[1:] - residual).T / offsets)[:, finished]
            signs = np.where(finished, signs, -signs)
        else:
            rejection_count += 1
            damping = max(10 * damping, misfit / np.sum((candidate - center) ** 2) / 10)
        step = lsq_linear(
            np.vstack([jacobian, np.sqrt(damping) * np.eye(count)]),
            np.append(-residual, np.zeros(count)),
            (-center, 1 - center),
            method="bvls",
        ).x
        candidate = np.clip(center + step, 0, 1)
        trial.record_answer(candidate if rejection_count < 4 else center)
        if rejection_count == 4:
            trial.stop_reason = "stalled"
            return
        if misfit - np.sum((residual + jacobian @ step) ** 2) < chdtri(count, 0.5):
            trial.stop_reason = "converged"
            return


def minimize_emulator(emulator: Function, starts: Array, lower: Array, upper: Array) -> Array:
    fits = [
        least_squares(emulator, start, bounds=(lower, upper), ftol=1e-4, max_nfev=30)
        for start in np.clip(starts, lower + 1e-9, upper - 1e-9)
    ]
    return min(fits, key=lambda fit: fit.cost).x


def fit_gaussian_process(points: Array, residuals: Array) -> Function:
    """Return the mean of an ARD squared-exponential process, fitted by maximum likelihood.

    All outputs share the kernel, and the noise variance is at least that of a run.
    """
    mean = residuals.mean(0)
    anomalies = residuals - mean
    gram, output_count = anomalies @ anomalies.T / anomalies.shape[1], anomalies.shape[1]
    distances = (points[:, None] - points) ** 2

    def compute_kernel(logs: Array) -> tuple[Array, Array]:
        signal = np.exp(logs[0] - distances @ np.exp(logs[2:]) / 2)
        return signal, signal + np.exp(logs[1]) * np.eye(len(points))

    def compute_cost(logs: Array) -> tuple[float, Array]:
        signal, kernel = compute_kernel(logs)
        factor = cho_factor(kernel + 1e-9 * signal[0, 0] * np.eye(len(points)))
        inverse = cho_solve(factor, np.eye(len(points)))
        sensitivity = inverse - inverse @ gram @ inverse
        weighted = sensitivity * signal
        gradient = [weighted.sum(), np.trace(sensitivity) * np.exp(logs[1])]
        gradient += [*(-np.exp(logs[2:]) / 2 * np.tensordot(weighted, distances))]
        return np.sum(inverse * gram) + 2 * np.log(np.diag(factor[0])).sum(), np.array(gradient)

    scale, count = np.log(np.mean(anomalies**2) + 1), points.shape[1]
    initial = np.array([scale + 1, scale - 3, *np.full(count, np.log(3 / count))])
    bounds = [(0, scale + 8), (np.log(RUN_VARIANCE), scale + 1), *[(-10, 6)] * count]
    logs = minimize(compute_cost, initial, jac=True, bounds=bounds, options={"maxfun": 30}).x
    weights = np.linalg.solve(compute_kernel(logs)[1], anomalies).reshape(-1, output_count)
    weights, precisions = np.exp(logs[0]) * weights, np.exp(logs[2:])
    return lambda point: mean + np.exp(-((points - point) ** 2) @ precisions / 2) @ weights


def run_hypercube_emulator(trial: Trial) -> None:
    """Run two waves of 5(N + 1) Latin hypercube runs, the second over half the range."""
    count = trial.problem.parameter_count
    lower, upper = np.zeros(count), np.ones(count)
    points, residuals = np.zeros((0, count)), np.zeros((0, len(trial.problem.target)))
    for _ in range(2):
        sample = LatinHypercube(count, rng=trial.generator).random(5 * (count + 1))
        wave = lower + (upper - lower) * sample
        outputs = trial.run_batch(wave)
        finished = np.isfinite(outputs).all(1)
        points = np.vstack([points, wave[finished]])
        residuals = np.vstack([residuals, outputs[finished]])
        starts = points[np.argsort(np.sum(residuals**2, axis=1))[:2]]
        best = minimize_emulator(fit_gaussian_process(points, residuals), starts, lower, upper)
        trial.record_answer(best)
        lower, upper = np.maximum(best - 0.25, 0), np.minimum(best + 0.25, 1)
    trial.stop_reason = "schedule"
