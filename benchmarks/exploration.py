"""History matching and refit on random nonlinear twins, with seeds that nothing was tuned on.

python benchmarks/exploration.py history-matching|refit [TRIAL_COUNT]
"""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import sigmatune
from sigmatune.inference.auto.long_fit import LongFit
from sigmatune.inference.exploration.history_matching import Implausibility

FIRST_SEED = 1000
OUTPUT_COUNT, HIDDEN_COUNT, NOISE = 40, 6, 0.1
"""`NOISE` is that of run minus target, which share its variance equally."""
WAVE_COUNT = 3
MODEL_FILE = """
import numpy as np
from exploration import build_twin

evaluate_model = build_twin({seed}, {parameter_count})[0]


def run(parameters, seed):
    outputs = evaluate_model(np.array([*parameters.values()]), np.random.default_rng(seed))
    return dict(zip("uv", outputs.reshape(2, 1, -1)))
"""
EXPERIMENT_FILE = """
model = {{ adapter = "python-inline", file = "model.py" }}
long.length = 1
observe = [
    {{ variable = "u", target.value = {targets[0]}, noise = {noise} }},
    {{ variable = "v", target.value = {targets[1]}, noise = {noise} }},
]
[parameters]
"""


def build_twin(seed, parameter_count):
    """Return a noisy model on the unit box, its true parameters and its target.

    It has linear, quadratic and saturating terms, and its parameters' effects span a factor of 10.
    """
    random = np.random.default_rng(seed)
    effects = np.geomspace(1, 0.1, parameter_count)[:, None]
    linear, quadratic = 2 * effects * random.normal(size=(2, parameter_count, OUTPUT_COUNT))
    inner = 1.5 * effects * random.normal(size=(parameter_count, HIDDEN_COUNT))
    outer = 0.5 * random.normal(size=(HIDDEN_COUNT, OUTPUT_COUNT))

    def evaluate_model(values, noise_random):
        offsets = values - 0.5
        means = offsets @ linear + offsets**2 @ quadratic + np.tanh(offsets @ inner) @ outer
        return noise_random.normal(means, NOISE / np.sqrt(2))

    truth = random.uniform(0.05, 0.95, parameter_count)
    return evaluate_model, truth, evaluate_model(truth, random)


def measure_history_matching(trial_count):
    """Print for each wave how often the truth is kept, and the largest volume that is left."""
    parameters = {f"p{index}": {"start": 0.5, "lower": 0, "upper": 1} for index in range(10)}
    results = np.zeros((trial_count, WAVE_COUNT, 2))
    for seed, waves in enumerate(results, FIRST_SEED):
        (evaluate_model, truth, target), random = (
            build_twin(seed, 10),
            np.random.default_rng([seed, 1]),
        )
        calibrator = sigmatune.Calibrator.from_target(
            parameters, target, NOISE, method="history-matching", seed=seed
        )
        for wave in waves:
            calibrator.tell(evaluate_model(calibrator.ask().points, random))
            fit, region = LongFit(calibrator.problem, calibrator.state.fit), calibrator.state.region
            implausibility = Implausibility(fit)
            excess = implausibility.compute_excess(fit.coordinates.to_points(truth[None]))[0]
            is_in_ranges = ((region.min(0) <= truth) & (truth <= region.max(0))).all()
            is_kept = excess <= implausibility.threshold and is_in_ranges
            wave[:] = is_kept, calibrator.state.volume_fraction
    for number, (is_kept, volumes) in enumerate(results.transpose(1, 2, 0), 1):
        print(
            f"wave {number}: truth kept {is_kept.sum():.0f} of {trial_count}, "
            f"volume <= {volumes.max():.1g}"
        )


def measure_refit(trial_count):
    """Print how often a refit with a fourfold weight agrees with a new calibration."""
    overrides, agreement_count, seconds = {"observe.1.weight": 4}, 0, []
    for seed in range(FIRST_SEED, FIRST_SEED + trial_count):
        with TemporaryDirectory() as name:
            directory, targets = Path(name), build_twin(seed, 5)[2].reshape(2, -1).tolist()
            bounds = [f"p{index} = {{ start = 0.5, lower = 0, upper = 1 }}" for index in range(5)]
            experiment = EXPERIMENT_FILE.format(targets=targets, noise=NOISE) + "\n".join(bounds)
            (directory / "experiment.toml").write_text(experiment)
            (directory / "model.py").write_text(MODEL_FILE.format(seed=seed, parameter_count=5))
            sigmatune.run(directory, directory / "stored")
            start_time = time.process_time()
            refit = sigmatune.refit(directory / "stored", overrides=overrides)
            seconds.append(time.process_time() - start_time)
            fresh = sigmatune.run(directory, directory / "new", overrides=overrides | {"seed": 2})
        estimate, sd = (np.array([*refit[key].values()]) for key in ("estimate", "sd"))
        agreement_count += (np.abs(fresh.estimate.values - estimate) < 2 * sd).all()
    print(f"all within 2 sd: {agreement_count} of {trial_count}; <= {max(seconds):.1f} CPU s")


if __name__ == "__main__":
    measure = {"history-matching": measure_history_matching, "refit": measure_refit}[sys.argv[1]]
    measure(int(sys.argv[2]) if sys.argv[2:] else 40)
