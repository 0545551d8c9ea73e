"""Classical least-squares problems.

mgh   More-Garbow-Hillstrom and More-Wild residuals from their standard starts. The stated noise is
      1% of the RMS residual at the start.
nist  NIST StRD regressions as twins of the certified values. The run and the target each have
      NIST's residual standard deviation.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from suite.problem import DATA_DIRECTORY, RUN_VARIANCE, Array, Function, Problem, draw_noise

# More-Garbow-Hillstrom and More-Wild


def evaluate_rosenbrock(x: Array) -> Array:
    return np.array([10 * (x[1] - x[0] ** 2), 1 - x[0]])


def evaluate_helical_valley(x: Array) -> Array:
    turns = (np.arctan2(x[1], x[0]) / (2 * np.pi) + 0.25) % 1 - 0.25
    return np.array([10 * (x[2] - 10 * turns), 10 * (np.hypot(x[0], x[1]) - 1), x[2]])


def evaluate_box_3d(x: Array) -> Array:
    t = np.arange(1, 11) / 10
    return np.exp(-t * x[0]) - np.exp(-t * x[1]) - x[2] * (np.exp(-t) - np.exp(-10 * t))


def evaluate_powell_singular(x: Array) -> Array:
    a, b, c, d = x
    return np.array([a + 10 * b, 5**0.5 * (c - d), (b - 2 * c) ** 2, 10**0.5 * (a - d) ** 2])


def evaluate_brown_dennis(x: Array) -> Array:
    t = np.arange(1, 21) / 5
    return (x[0] + t * x[1] - np.exp(t)) ** 2 + (x[2] + x[3] * np.sin(t) - np.cos(t)) ** 2


def evaluate_watson(x: Array) -> Array:
    powers = np.vander(np.arange(1, 30) / 29, len(x), increasing=True)
    derivative = powers[:, :-1] @ (np.arange(1, len(x)) * x[1:])
    return np.append(derivative - (powers @ x) ** 2 - 1, [x[0], x[1] - x[0] ** 2 - 1])


def evaluate_brown_almost_linear(x: Array) -> Array:
    return np.append(x[:-1] + x.sum() - len(x) - 1, x.prod() - 1)


def evaluate_bdqrtic(x: Array) -> Array:
    squares = np.correlate(x[:-1] ** 2, [1, 2, 3, 4]) + 5 * x[-1] ** 2
    return np.append(3 - 4 * x[:-4], squares)


def build_mgh(
    residual: Function,
    start: ArrayLike,
    bounds: tuple[ArrayLike, ArrayLike],
    minimiser: ArrayLike | None,
    generator: np.random.Generator,
    has_truth: bool = False,
) -> Problem:
    """The collections define no bounds, so `bounds` is a box around the start and the minimiser."""
    start = np.array(start, float)
    noise = 0.01 * np.sqrt(np.mean(residual(start) ** 2))
    lower, upper = (np.broadcast_to(bound, start.shape).astype(float) for bound in bounds)
    return Problem(
        function=lambda values: residual(values) / noise,
        target=draw_noise(len(residual(start)), None, generator),
        lower=lower,
        upper=upper,
        start=start,
        reference=start if minimiser is None else np.array(minimiser, float),
        has_truth=has_truth,
        log_scale=np.zeros(len(start), bool),
    )


# NIST StRD


def evaluate_gauss(b: Array, x: Array) -> Array:
    peaks = sum(b[i] * np.exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * np.exp(-b[1] * x) + peaks


NIST_MODELS: dict[str, Callable[[Array, Array], Array]] = {
    "Misra1a": lambda b, x: b[0] * (1 - np.exp(-b[1] * x)),
    "Chwirut2": lambda b, x: np.exp(-b[0] * x) / (b[1] + b[2] * x),
    "Rat43": lambda b, x: b[0] / (1 + np.exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "MGH17": lambda b, x: b[0] + b[1] * np.exp(-x * b[3]) + b[2] * np.exp(-x * b[4]),
    "Kirby2": lambda b, x: np.polyval(b[2::-1], x) / np.polyval([b[4], b[3], 1], x),
    "Thurber": lambda b, x: np.polyval(b[3::-1], x) / np.polyval([*b[:3:-1], 1], x),
    "Gauss3": evaluate_gauss,
}


def build_nist(
    file: Path, model: Callable[[Array, Array], Array], generator: np.random.Generator
) -> Problem:
    """Use NIST's start 1, except for MGH17 (Osborne 1), whose start 2 is the standard one.

    The bounds enclose the start and the certified value with a margin on each side. The margin is
    the largest of their distance, 25% of their magnitude and 4 certified standard deviations. A
    parameter whose sign is the same in both keeps at least half of the smaller magnitude.
    """
    lines = file.read_text().splitlines()
    rows = [line.split() for line in lines[40:60]]
    table = np.array([row[2:] for row in rows if row[1:2] == ["="]], float)
    start, certified = table[:, int(file.stem == "MGH17")], table[:, 2]
    residual_sd = next(float(row[-1]) for row in rows if row[:2] == ["Residual", "Standard"])
    predictor, noise = np.loadtxt(lines[60:])[:, 1], residual_sd / np.sqrt(RUN_VARIANCE)
    low, high = np.minimum(start, certified), np.maximum(start, certified)
    margin = np.max([high - low, np.maximum(-low, high) / 4, 4 * table[:, 3]], axis=0)

    def evaluate(values: Array) -> Array:
        return model(values, predictor) / noise

    return Problem(
        function=evaluate,
        target=evaluate(certified) + draw_noise(len(predictor), None, generator),
        lower=np.where(low > 0, np.maximum(low - margin, low / 2), low - margin),
        upper=np.where(high < 0, np.minimum(high + margin, high / 2), high + margin),
        start=start,
        reference=certified,
        has_truth=True,
        log_scale=np.zeros(len(start), bool),
    )


BUILDERS = {
    "mgh/rosenbrock": partial(
        build_mgh, evaluate_rosenbrock, [-1.2, 1], (-2, 2), [1, 1], has_truth=True
    ),
    "mgh/helical-valley": partial(
        build_mgh, evaluate_helical_valley, [-1, 0, 0], (-3, 4), [1, 0, 0], has_truth=True
    ),
    "mgh/box-3d": partial(build_mgh, evaluate_box_3d, [0, 10, 20], (-1, [5, 20, 30]), [1, 10, 1]),
    "mgh/powell-singular": partial(
        build_mgh, evaluate_powell_singular, [3, -1, 0, 1], (-4, 5), [0, 0, 0, 0], has_truth=True
    ),
    "mgh/brown-dennis": partial(
        build_mgh,
        evaluate_brown_dennis,
        [25, 5, -5, -1],
        ([-30, -10, -10, -5], [40, 30, 10, 5]),
        [-11.59, 13.2, -0.403, 0.237],
    ),
    "mgh/watson": partial(build_mgh, evaluate_watson, [0.5] * 6, (-2, 3), None),
    "mgh/brown-almost-linear": partial(
        build_mgh, evaluate_brown_almost_linear, [0.5] * 10, (0, 2), [1] * 10
    ),
    "mgh/bdqrtic": partial(build_mgh, evaluate_bdqrtic, [1] * 12, (-1, 2), None),
    **{
        f"nist/{name}": partial(build_nist, DATA_DIRECTORY / "nist" / f"{name}.dat", model)
        for name, model in NIST_MODELS.items()
    },
}
