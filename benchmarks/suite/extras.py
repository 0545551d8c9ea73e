"""Further problems, with features that the standard groups lack. Their names begin with `extra`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from suite.climates import build_gcm
from suite.problem import Array, Function, Problem, draw_noise
from suite.regressions import build_mgh

FILL_VALUE = 9.97e36
SINE_LATITUDES = np.linspace(0.025, 0.975, 20)


def evaluate_wood(x: Array) -> Array:
    a, b, c, d = x
    valleys = [10 * (b - a**2), 1 - a, 90**0.5 * (d - c**2), 1 - c]
    return np.array([*valleys, 10**0.5 * (b + d - 2), (b - d) / 10**0.5])


def evaluate_jennrich_sampson(x: Array) -> Array:
    i = np.arange(1, 11)
    return 2 + 2 * i - np.exp(i * x[0]) - np.exp(i * x[1])


def evaluate_enzyme_rate(x: Array) -> Array:
    """Return Kowalik and Osborne's rational function."""
    u = np.geomspace(4, 0.0625, 11)
    return x[0] * (u**2 + u * x[1]) / (u**2 + u * x[2] + x[3])


def evaluate_damped_oscillator(x: Array) -> Array:
    amplitude, damping, frequency, offset = x
    t = np.linspace(0, 6, 40)
    return offset + amplitude * np.exp(-damping * t) * np.cos(frequency * t)


def evaluate_energy_balance(x: Array) -> Array:
    """Return the temperatures and albedos of Budyko's model, which can freeze over."""
    emission, feedback, transport, ice_albedo, ocean_albedo = x
    insolation = 340 * (1 - 0.241 * (3 * SINE_LATITUDES**2 - 1))
    temperature = np.full(len(insolation), 20.0)
    for _ in range(60):
        ice = (1 - np.tanh((temperature + 10) / 5)) / 2
        albedo = ocean_albedo + (ice_albedo - ocean_albedo) * ice
        forcing = insolation * (1 - albedo) - emission
        temperature = (forcing + transport * forcing.mean() / feedback) / (feedback + transport)
    return np.concatenate([temperature, 50 * albedo])


def build_twin(
    function: Function, noise: float, rows: ArrayLike, generator: np.random.Generator
) -> Problem:
    """Return a twin of `function`, whose `rows` are (lower, start, truth, upper)."""
    lower, start, truth, upper = np.array(rows, float).T
    outputs = function(truth) / noise
    target = outputs + draw_noise(len(outputs), None, generator)
    is_log = (lower > 0) & (upper > 30 * lower)
    return Problem(
        lambda values: function(values) / noise, target, lower, upper, start, truth, True, is_log
    )


def build_unreliable_gcm(
    corrupt: Callable[[Array, np.random.Generator], Array],
    probability: float,
    generator: np.random.Generator,
) -> Problem:
    """Return an 8-parameter twin whose runs are passed through `corrupt` with `probability`."""
    problem = build_gcm(8, generator, structural_rms=0)

    def simulate(values: Array, source: np.random.Generator) -> Array:
        outputs = problem.simulate(values, source)
        return corrupt(outputs, source) if source.random() < probability else outputs

    return replace(
        problem, stochastic_function=simulate, reference=problem.best_values, has_truth=False
    )


def build_deterministic_gcm(generator: np.random.Generator) -> Problem:
    """Return a 10-parameter imperfect model whose runs have no noise."""
    problem = build_gcm(10, generator)
    return replace(
        problem,
        stochastic_function=lambda values, _: problem.function(values),
        reference=problem.best_values,
    )


def build_global_means(generator: np.random.Generator) -> Problem:
    """Return a twin with 12 parameters and only 5 outputs, so that many answers fit."""
    problem = build_gcm(12, generator, structural_rms=0, correlated=False)
    selected = slice(0, 250, 50)
    return replace(
        problem,
        function=lambda values: 3 * problem.function(values)[selected],
        target=3 * problem.function(problem.reference)[selected] + draw_noise(5, None, generator),
        has_truth=False,
    )


BUILDERS = {
    "extra/wood": partial(build_mgh, evaluate_wood, [-3, -1, -3, -1], (-4, 3), [1, 1, 1, 1]),
    "extra/jennrich-sampson": partial(
        build_mgh, evaluate_jennrich_sampson, [0.3, 0.4], (-0.5, 0.5), [0.258, 0.258]
    ),
    "extra/enzyme": partial(
        build_twin,
        evaluate_enzyme_rate,
        0.002,
        [
            (0.05, 0.35, 0.19, 0.5),
            (0.05, 0.39, 0.19, 1),
            (0.05, 0.42, 0.12, 1),
            (0.05, 0.39, 0.14, 1),
        ],
    ),
    "extra/oscillator": partial(
        build_twin,
        evaluate_damped_oscillator,
        0.05,
        [(0.5, 1, 2, 3), (0.02, 0.8, 0.3, 2), (1, 1.8, 2.4, 3.5), (-1, 0, 0.4, 1)],
    ),
    "extra/energy-balance": partial(
        build_twin,
        evaluate_energy_balance,
        0.5,
        [
            (190, 198, 204, 215),
            (1.5, 1.8, 2.1, 2.6),
            (2, 4.5, 3.2, 5.5),
            (0.45, 0.52, 0.6, 0.7),
            (0.22, 0.27, 0.3, 0.35),
        ],
    ),
    "extra/lost-runs": partial(build_unreliable_gcm, lambda outputs, _: outputs * np.nan, 0.2),
    "extra/fill-values": partial(
        build_unreliable_gcm, lambda outputs, _: np.append(outputs[1:], FILL_VALUE), 0.15
    ),
    "extra/outliers": partial(
        build_unreliable_gcm, lambda outputs, source: source.normal(outputs, 1000), 0.1
    ),
    "extra/deterministic": build_deterministic_gcm,
    "extra/global-means": build_global_means,
}
