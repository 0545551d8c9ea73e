"""Problems that resemble the tuning of a climate model.

gcm     Synthetic climate-like responses. Each seed draws a new response.
e3sm    QuadTune's quadratic emulator of E3SM, with assumed noise and a random truth.
lorenz  Lorenz '63 moments from the non-chaotic start (5, 5, 5).
"""

from dataclasses import replace
from functools import cache, partial

import numba
import numpy as np
from numpy.typing import NDArray

from suite.problem import DATA_DIRECTORY, RUN_VARIANCE, Array, Problem, draw_noise


@cache
def compute_correlation_root(field_count: int, latitude_count: int, length: float) -> Array:
    """Return the root of exp(-chord / length) on a global grid, for independent fields."""
    latitude, longitude = np.meshgrid(
        np.pi * ((np.arange(latitude_count) + 0.5) / latitude_count - 0.5),
        np.pi * np.arange(2 * latitude_count) / latitude_count,
        indexing="ij",
    )
    horizontal = np.cos(latitude) * np.exp(1j * longitude)
    positions = np.stack([horizontal.real, horizontal.imag, np.sin(latitude)], -1).reshape(-1, 3)
    chords = np.linalg.norm(positions[:, None] - positions, axis=-1)
    return np.kron(np.eye(field_count), np.linalg.cholesky(np.exp(-chords / length)))


def build_gcm(
    parameter_count: int,
    generator: np.random.Generator,
    structural_rms: float = 2,
    correlated: bool = True,
    crashes: bool = False,
) -> Problem:
    """Return a response with 256 outputs: two fields on an 8 by 16 grid.

    Sensitivities decay as 1/rank, from an RMS of 8 times the noise over half of the range. Each
    parameter has a saturating main effect and a quadratic term, their patterns overlap, and five
    saturating processes couple them. A third of the parameters span two or three decades.
    """
    count, pattern_root = parameter_count, compute_correlation_root(2, 8, 0.8)

    def draw_patterns(pattern_count: int) -> Array:
        return generator.standard_normal((pattern_count, 256)) @ pattern_root.T

    sensitivity = generator.permutation(8 / np.arange(1, count + 1))
    mixing = generator.standard_normal((count, 4)) / 2
    main_patterns = 0.8 * mixing @ draw_patterns(4) + 0.6 * draw_patterns(count)
    quadratic_patterns, process_patterns = draw_patterns(count), draw_patterns(5)
    steepness, offset = generator.uniform(0.5, 2, count), generator.uniform(-0.5, 0.5, count)
    process_weights = generator.standard_normal((5, count)) * sensitivity
    process_weights /= np.linalg.norm(sensitivity)
    process_offset = generator.uniform(-1, 1, 5)

    log_scale = np.arange(count) % 3 == 1
    lower = 10 ** generator.uniform(-6, 3, count)
    decades = np.where(log_scale, generator.uniform(2, 3, count), generator.uniform(0.3, 1, count))
    upper = lower * 10**decades
    box = Problem(np.negative, np.zeros(0), lower, upper, lower, lower, False, log_scale)

    def evaluate(values: Array) -> Array:
        z = 2 * box.convert_to_unit(values) - 1
        main = sensitivity * np.tanh(steepness * (z - offset)) / np.tanh(steepness)
        processes = 2 * np.tanh(1.5 * process_weights @ z + process_offset)
        quadratic = 0.4 * sensitivity * z**2
        return main @ main_patterns + quadratic @ quadratic_patterns + processes @ process_patterns

    truth = box.convert_to_physical(generator.uniform(0.1, 0.9, count))
    start = box.convert_to_physical(generator.uniform(0.25, 0.75, count))
    noise_root = compute_correlation_root(2, 8, 0.3) if correlated else None
    target = evaluate(truth) + structural_rms * draw_patterns(1)[0]
    problem = replace(
        box,
        function=evaluate,
        target=target + draw_noise(256, noise_root, generator),
        start=start,
        reference=truth,
        has_truth=not structural_rms,
        noise_root=noise_root,
    )
    return add_crash_region(problem, np.argsort(-sensitivity)[:3]) if crashes else problem


def add_crash_region(problem: Problem, indices: NDArray[np.intp]) -> Problem:
    """Make the model crash in a half-space 0.05 unit ranges beyond the best point, in `indices`."""
    best = problem.convert_to_unit(problem.best_values)[indices]
    normal = np.sign(best - problem.convert_to_unit(problem.start)[indices]) / np.sqrt(len(indices))

    def is_crash(values: Array) -> bool:
        return bool((problem.convert_to_unit(values)[indices] - best) @ normal > 0.05)

    return replace(problem, reference=problem.best_values, is_crash=is_crash)


E3SM_PARAMETERS = {  # lower, default, upper
    "clubb_c1": (1.0, 2.4, 5.0),
    "clubb_gamma_coef": (0.1, 0.12, 0.5),
    "zmconv_tau": (1800, 3600, 14400),
    "zmconv_dmpdz": (-2.0e-3, -0.7e-3, -0.1e-3),
    "zmconv_ke": (0.5e-6, 2.5e-6, 10e-6),
    "zmconv_micro_dcs": (100e-6, 150e-6, 400e-6),
    "zmconv_auto_fac": (3.0, 7.0, 7.5),
    "zmconv_accr_fac": (1.3, 1.5, 2.0),
    "p3_nc_autocon_expon": (-1.79, -1.2, -0.7),
    "p3_qc_accret_expon": (1.1, 1.15, 1.3),
    "p3_embryonic_rain_size": (15e-6, 25e-6, 40e-6),
    "p3_mincdnc": (5e6, 20e6, 30e6),
    "cldfrc_dp1": (0.01, 0.018, 0.1),
    "nucleate_ice_subgrid": (1.0, 1.35, 1.4),
}


def build_e3sm(generator: np.random.Generator, structural_rms: float) -> Problem:
    """Return SWCF, LWCF, PRECT and TMQ in 15-degree boxes (1,152 outputs), from E3SM's defaults.

    The stated noise is assumed: 8%, 8%, 15% and 3% of each field's global mean.
    """
    lower, default, upper = np.array([*E3SM_PARAMETERS.values()]).T
    noise = np.repeat([0.08, 0.08, 0.15, 0.03], 288)[:, None]
    jacobian, curvatures = (
        np.load(DATA_DIRECTORY / "quadtune" / f"{name}Matrix.npy") / noise
        for name in ("Sens", "Curv")
    )

    def evaluate(values: Array) -> Array:
        change = (values - default) / np.abs(default)
        return jacobian @ change + curvatures @ change**2 / 2

    truth = lower + (upper - lower) * generator.uniform(0.1, 0.9, len(default))
    noise_root = compute_correlation_root(4, 12, 0.15)
    bias = structural_rms * compute_correlation_root(4, 12, 0.8) @ generator.standard_normal(1152)
    return Problem(
        function=evaluate,
        target=evaluate(truth) + bias + draw_noise(1152, noise_root, generator),
        lower=lower,
        upper=upper,
        start=default,
        reference=truth,
        has_truth=not structural_rms,
        log_scale=np.zeros(len(default), bool),
        noise_root=noise_root,
    )


# Lorenz '63


@numba.njit
def integrate_lorenz63(values: Array, state: Array, step_count: int) -> Array:
    """Return the means of x, y, z and their squares after 2,000 Heun steps of 0.01."""
    sigma, rho, beta = values
    x, y, z = state
    sums = np.zeros(6)
    for step in range(-2000, step_count):
        dx, dy, dz = sigma * (y - x), x * (rho - z) - y, x * y - beta * z
        u, v, w = x + 0.01 * dx, y + 0.01 * dy, z + 0.01 * dz
        x += 0.005 * (dx + sigma * (v - u))
        y += 0.005 * (dy + u * (rho - w) - v)
        z += 0.005 * (dz + u * v - beta * w)
        if abs(x) + abs(y) + abs(z) < 1e-100:  # avoids subnormal arithmetic at the origin
            break
        if step >= 0:
            for index, value in enumerate((x, y, z, x * x, y * y, z * z)):
                sums[index] += value
    return sums / step_count


LORENZ_TRUTH = np.array([10, 28, 8 / 3])


def simulate_lorenz63(values: Array, generator: np.random.Generator) -> Array:
    return integrate_lorenz63(values, generator.normal([0, 0, 20], 5), 48_000)


@cache
def measure_lorenz63_noise() -> tuple[Array, Array]:
    """Return the stated noise and the root of its correlation, from 200 runs at the truth."""
    generator = np.random.default_rng(0)
    runs = np.array([simulate_lorenz63(LORENZ_TRUTH, generator) for _ in range(200)])
    root = np.linalg.cholesky(np.corrcoef(runs.T) + 1e-9 * np.eye(6))
    return runs.std(0, ddof=1) / np.sqrt(RUN_VARIANCE), root


def build_lorenz63(generator: np.random.Generator) -> Problem:
    """The noise-free function is approximated by a run that is 10 times as long."""
    noise, noise_root = measure_lorenz63_noise()
    return Problem(
        function=lambda values: integrate_lorenz63(values, np.array([1.0, 2, 20]), 480_000) / noise,
        target=simulate_lorenz63(LORENZ_TRUTH, generator) / noise,
        lower=np.array([0.5, 0.5, 0.5]),
        upper=np.array([20.0, 50, 8]),
        start=np.array([5.0, 5, 5]),
        reference=LORENZ_TRUTH,
        has_truth=True,
        log_scale=np.zeros(3, bool),
        noise_root=noise_root,
        stochastic_function=lambda values, source: simulate_lorenz63(values, source) / noise,
    )


BUILDERS = {
    "gcm/5": partial(build_gcm, 5),
    "gcm/15": partial(build_gcm, 15),
    "gcm/40": partial(build_gcm, 40),
    "gcm/15-crash": partial(build_gcm, 15, crashes=True),
    "gcm/15-twin": partial(build_gcm, 15, structural_rms=0),
    "gcm/15-twin-independent": partial(build_gcm, 15, structural_rms=0, correlated=False),
    "e3sm/twin": partial(build_e3sm, structural_rms=0),
    "e3sm/biased": partial(build_e3sm, structural_rms=2),
    "lorenz/63": build_lorenz63,
}
