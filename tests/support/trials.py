"""The test problems of the schedule benchmarks, and a way to compare methods on them."""

import copy
import shutil
import tomllib
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from sigmatune._support.names import LONG
from sigmatune._support.resources import get_resource_path
from sigmatune._support.toml_io import apply_override
from sigmatune.driver.cancellation import CancellationToken
from sigmatune.driver.evaluator import Evaluator
from sigmatune.driver.runner import open_runner, prepare_site
from sigmatune.driver.truth import generate_target
from sigmatune.execution.sites import Site
from sigmatune.inference.method import NoUsableRunsError, Proposal
from sigmatune.problem.calibrator import Calibrator
from sigmatune.problem.loading import build_experiment
from sigmatune.problem.objective import build_problem
from sigmatune.problem.registry import get_method_spec


def load_example(name, **overrides):
    """Return the table of the example `name` with `overrides`, whose keys use __ for a dot."""
    table = tomllib.loads((get_resource_path("examples") / name / "experiment.toml").read_text())
    return apply_overrides(table, overrides)


def apply_overrides(table, overrides):
    for key, value in overrides.items():
        table = apply_override(table, key.replace("__", "."), value)
    return table


def remove_short_runs(table):
    return {key: value for key, value in table.items() if key != "short"}


def get_sd(result):
    return np.sqrt(np.diag(result.covariance))


def get_codes(result):
    return [diagnostic.code for diagnostic in result.diagnostics]


def _build_observations(runs, *names):
    return [{"variable": name, "runs": runs} for name in names]


CHAOTIC_START = {
    name: {"start": start, "lower": 0} for name, start in (("sigma", 7), ("rho", 35), ("beta", 2))
}

PROBLEMS = {
    "lorenz96-reduced": load_example("lorenz96-reduced"),
    "noisy-starts": load_example("lorenz96", truth__start_noise=0.05),
    # Over 0.02 time units the slow variables feel the fast ones, but hardly how those evolve.
    "unseen-parameter": load_example(
        "lorenz96",
        observe=_build_observations("long", "X", "Y", "XX", "XY", "YY")
        + _build_observations("short", "Xk"),
        short__length=0.005,
        truth__short_noise=1e-3,
    ),
    "biased-short-runs": load_example(
        "lorenz63",
        parameters=CHAOTIC_START,
        truth__short_parameters={"rho": 33, "beta": 2.3},
        truth__short_noise=1e-4,
    ),
    "twelve-long-only": remove_short_runs(
        load_example(
            "lorenz96-reduced",
            model__slow=10,
            truth__model__slow=10,
            parameters={"p1": {"start": 1, "sd": 0.5}, "p2": {"start": 1, "sd": 0.5}}
            | {f"F{k}": {"start": 2 * (-1) ** (k // 3), "sd": 1} for k in range(1, 11)},
            observe=_build_observations("long", "Xk", "XXk", "XX1", "XX2"),
            long__length=505,
        )
    ),
}


TWINS = {
    "Lorenz '63, noisy short targets": load_example("lorenz63", truth__short_noise=1e-3),
    "Lorenz '63, no short runs": remove_short_runs(
        load_example("lorenz63", parameters=CHAOTIC_START)
    ),
    "Lorenz '96, noisy short targets": load_example("lorenz96", truth__short_noise=1e-3),
    "unseen-parameter": PROBLEMS["unseen-parameter"],
    "biased-short-runs": PROBLEMS["biased-short-runs"],
}
COARSE_CORE = load_example("held-suarez-demo", truth__model={"truncation": 42})


class TwinTrial(ExitStack):
    """One `seed` of the experiment `table`, on which methods can be tried against one target."""

    def __init__(self, table, seed):
        super().__init__()
        self.table = copy.deepcopy(table) | {"seed": seed}
        if "short" in table:  # every schedule gets the same start states
            self.table["short"].setdefault("states", 10)
        self.experiment = build_experiment(apply_overrides(self.table, {"method.schedule": "auto"}))
        self.directory = Path(self.enter_context(TemporaryDirectory()))
        site = prepare_site(Site.load("local"), self.experiment, CancellationToken())
        runner = self.enter_context(open_runner(self.directory, site))
        target = generate_target(self.experiment, runner)
        self.evaluator = Evaluator(self.experiment, target, runner)
        self.problem = build_problem(self.experiment, target)

    def run_round(self, proposal, round_number):
        """Return the outputs of `proposal`, with the seeds of `round_number`."""
        results = self.evaluator.evaluate(proposal, round_number, "trial")
        shutil.rmtree(self.directory / "members" / "trial", ignore_errors=True)
        return results.method_outputs

    def iterate_results(self, budget=100, **method):
        """Yield the long runs so far and the result, before each long round and at the end."""
        overrides = {f"method.{key}": value for key, value in method.items()}
        experiment = build_experiment(apply_overrides(self.table, overrides))
        spec = get_method_spec(experiment.method)
        optimizer = spec.create(experiment.method, self.problem, experiment.short)
        state = optimizer.create_state(experiment.space.start_values)
        calibrator, run_count = Calibrator(optimizer, state, experiment.create_random), 0
        with suppress(NoUsableRunsError):
            for number, proposal in enumerate(calibrator, 1):
                if proposal.configuration == LONG:
                    if run_count + len(proposal.points) > budget:
                        break
                    yield run_count, calibrator.result
                    run_count += len(proposal.points)
                with np.errstate(over="ignore", invalid="ignore"):
                    calibrator.tell(self.run_round(proposal, number))
            yield run_count, calibrator.conclude()

    def calibrate(self, budget=100, **method):
        """Return the number of long runs, and the final result."""
        return list(self.iterate_results(budget, **method))[-1]

    def measure_misfit(self, values, run_count=4):
        """Return the mean misfit at `values` of runs that no method has seen."""
        outputs = self.run_round(Proposal(LONG, np.tile(values, (run_count, 1))), 10**6)[:, 0]
        with np.errstate(over="ignore", invalid="ignore"):
            return np.nan_to_num(self.problem.compute_misfit(outputs).mean(), nan=np.inf)


class UnreliableTrial(TwinTrial):
    """A fifth of the members fail, at random."""

    def run_round(self, proposal, round_number):
        outputs = super().run_round(proposal, round_number)
        shape = outputs.shape[: 1 if proposal.configuration == LONG else 2]
        outputs[self.experiment.create_random(round_number, 1).random(shape) < 0.2] = np.nan
        return outputs
