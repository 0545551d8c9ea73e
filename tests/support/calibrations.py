"""Calibrations by `auto` of small functions and models."""

import numpy as np

import sigmatune
from sigmatune import Calibrator

UNIT_WIDTH = {"start": 0, "sd": 1}
TWO_PARAMETERS = dict.fromkeys("ab", {"start": 0.5, "sd": 0.25})  # noqa: RUF024


def calibrate_function(function, parameters, target, noise=1, max_runs=100, **settings):
    """Return the result of fitting `function(*values)`, and the points of each round."""
    calibrator, rounds = Calibrator.from_target(parameters, target, noise, **settings), []
    for proposal in calibrator:
        if sum(map(len, rounds)) + len(proposal.points) > max_runs:
            break
        rounds.append(proposal.points)
        calibrator.tell([function(*values) for values in proposal.points])
    return calibrator.conclude(), rounds


def calibrate_linear_model(jacobian, target_error, run_sd, random, max_runs=100):
    """Return the result, error and run count for outputs `values @ jacobian` of noise 1."""
    truth = random.uniform(-1, 1, len(jacobian))
    parameters = {f"p{index}": {"start": 0, "lower": -5, "upper": 5} for index in range(len(truth))}
    result, rounds = calibrate_function(
        lambda *values: random.normal(values @ jacobian, run_sd),
        parameters,
        truth @ jacobian + target_error,
        max_runs=max_runs,
        seed=int(random.integers(2**31)),
    )
    return result, result.estimate - truth, sum(map(len, rounds))


def calibrate_folded_model(parameter_count, random, output_count):
    """Return the result and the error for a twin that turns once in each of its parameters."""
    slopes, folds = random.normal(0, 30, (2, parameter_count, output_count))
    turning_points, starts, truth = random.uniform(0.15, 0.85, (3, parameter_count))

    def evaluate(*values):
        outputs = values @ slopes + 8 * np.abs(values - turning_points) @ folds
        return random.normal(outputs, 0.5**0.5)

    parameters = {
        f"p{index}": {"start": start, "lower": 0, "upper": 1}
        for index, start in enumerate(starts.tolist())
    }
    max_runs = 20 * (parameter_count + 1)
    result, _ = calibrate_function(evaluate, parameters, evaluate(*truth), max_runs=max_runs)
    return result, result.estimate - truth


def run_campaign(directory, model, experiment, **overrides):
    """Return the status of a campaign of the Python source `model` and the TOML `experiment`."""
    (directory / "model.py").write_text(model)
    adapter = 'model = { adapter = "python-inline", file = "model.py" }\n'
    (directory / "experiment.toml").write_text(adapter + experiment)
    overrides = {key.replace("__", "."): value for key, value in overrides.items()}
    sigmatune.run(directory / "experiment.toml", directory / "campaign", overrides=overrides)
    return sigmatune.status(directory / "campaign")


def run_linear_twin(directory, truth, output_count, slope_sd, **overrides):
    """Return the status of a linear twin with independent N(0, 1) noise at each of 40 steps."""
    model = f"""import numpy as np
SLOPES = np.random.default_rng(0).normal(0, {slope_sd}, ({len(truth)}, {output_count}))
def run(parameters, length, seed):
    noise = np.random.default_rng(seed).normal(size=(round(length), {output_count}))
    return {{"y": np.array([parameters[name] for name in {list(truth)}]) @ SLOPES + noise}}
"""
    lines = [f"parameters.{name} = 1\ntruth.parameters.{name} = {truth[name]}" for name in truth]
    experiment = "\n".join(["long.length = 40", *lines, '[[observe]]\nvariable = "y"'])
    return run_campaign(directory, model, experiment, **overrides)
