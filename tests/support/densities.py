"""Probability densities with known moments."""

import numpy as np

from sigmatune import Calibrator
from sigmatune.inference.mcmc.metropolis import Metropolis
from sigmatune.inference.mcmc.sampler import Density

MEAN, COVARIANCE_SQRT = np.array([1.0, -2.0]), np.array([[2.0, 0], [0.45, 0.2]])


def whiten_gaussian(points):
    """Map `points` (..., 2) of a correlated Gaussian to standard normal variables."""
    return np.linalg.solve(COVARIANCE_SQRT, (points - MEAN).T).T


def whiten_banana(points):
    """Map `points` (..., 2) of a banana-shaped density to standard normal variables."""
    x, y = points[..., 0], points[..., 1]
    return np.stack([x, y + 0.5 * (x**2 - 1)], axis=-1)


def count_adaptation_steps(chain_count, seed, parameter_count=8):
    """Return the steps until the proposal of `chain_count` chains matches a narrow Gaussian.

    The Gaussian has `parameter_count` dimensions and is drawn from `seed`. The proposal matches
    when its standard deviation is within a factor of 2 in every direction.
    """
    random = np.random.default_rng(seed)
    rotation = np.linalg.qr(random.standard_normal((parameter_count, parameter_count)))[0]
    whitening = rotation * np.geomspace(1, 100, parameter_count)
    density = Density(
        lambda points: np.zeros(len(points)), np.eye(parameter_count) / 10, "residuals"
    )
    sampler = Metropolis(density, chain_count)
    calibrator = Calibrator(
        sampler, sampler.create_state(np.zeros(parameter_count)), lambda _: random
    )
    for proposal in calibrator:
        state = calibrator.state
        sd_ratios = np.linalg.svdvals(whitening.T @ state.adaptation.covariance_sqrt)
        if np.abs(np.log2(sd_ratios)).max() <= 1:
            return state.step_count
        calibrator.tell(proposal.points @ whitening)
    raise AssertionError("a sampler never finishes by itself")
