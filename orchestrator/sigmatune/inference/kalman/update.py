"""The Kalman update that UKI and ETKI share, in whitened square-root form.

The state is a mean m and a square root S of its covariance. Its ensemble is m + S z for the rows z
of a design. Outputs are whitened, so the only matrices that are inverted have the ensemble's size.
"""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from sigmatune._support.types import Array
from sigmatune.inference.method import NoUsableRunsError

DESIGN_RANK_TOLERANCE = 1e-9
"""Relative singular values of a design below this are directions that it does not span."""
_EIGENVALUE_TOLERANCE = 1e-12
"""Relative eigenvalues below this are within a hundred times their round-off."""
_ROUND_OFF = 1e-14


class EnsembleDesign(Protocol):
    def draw_points(self, parameter_count: int, random: np.random.Generator) -> Array:
        """Return the rows z, (point, parameter), of which the first is the center, 0.

        The other rows have mean 0, and the same spread in every direction that they span.
        """


@dataclass(frozen=True)
class Linearization:
    """The linear regression of an ensemble's outputs on its design."""

    center: Array
    """(start state, output): the outputs at z = 0. NaN for a start state with too few runs."""
    jacobian: Array
    """(parameter, start state, output), per unit of z."""
    residuals: Array
    """(point, start state, output), weighted so that their products sum to a covariance."""

    @classmethod
    def fit(cls, design: Array, outputs: Array) -> Self:
        """Regress `outputs` (point, start state, output) on `design` (point, parameter).

        Failed members are NaN, and are omitted without reweighting the others. So one failed point
        of a pair leaves a one-sided difference, and a failed pair leaves a zero derivative.
        """
        center = np.full(outputs.shape[1:], np.nan)
        jacobian = np.zeros((design.shape[1], *outputs.shape[1:]))
        residuals = np.zeros(outputs.shape)
        weight = 1 / np.linalg.norm(design, 2)
        is_finished = np.asarray(np.isfinite(outputs).all(axis=2))
        for start in np.flatnonzero(is_finished.sum(0) > 1):
            rows = is_finished[:, start]
            z, y = design[rows], outputs[rows, start]
            origin, base = (z[0], y[0].copy()) if rows[0] else (z.mean(0), y.mean(0))
            z, y = z - origin, np.subtract(y, base, out=y)
            jacobian[:, start] = derivatives = np.linalg.pinv(z, DESIGN_RANK_TOLERANCE) @ y
            center[start] = base - origin @ derivatives
            residuals[rows, start] = weight * (y - z @ derivatives)
        if np.isnan(center).all():
            raise NoUsableRunsError
        return cls(center, jacobian, residuals)


def compute_kalman_update(
    jacobian: Array, linearization_residuals: Array, innovation: Array
) -> tuple[Array, Array]:
    """Return the mean of z and a square root of its covariance, for z ~ N(0, 1) and unit noise.

    This is the paper's eq. 7 with its sign corrected. `jacobian` is (parameter, output),
    `innovation` is the target minus the center, and `linearization_residuals` add to the noise.
    """
    size, residuals = len(jacobian), linearization_residuals
    if len(residuals) > residuals.shape[1]:  # more members than outputs
        residuals = np.asarray(np.linalg.qr(residuals, mode="r"))
    cross = jacobian @ residuals.T
    gram = np.block([[jacobian @ jacobian.T, cross], [cross.T, residuals @ residuals.T]])
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    # Below round-off a direction carries no information, however small the stated noise is.
    is_informative = eigenvalues > _ROUND_OFF * eigenvalues[-1]
    variances = np.where(is_informative, 1 / (1 + np.abs(eigenvalues)), 1)
    scores = eigenvectors.T @ np.concatenate([jacobian @ innovation, residuals @ innovation])
    mean = eigenvectors[:size] @ np.where(is_informative, variances * scores, 0)
    return mean, compute_cholesky_factor(eigenvectors[:size] * np.sqrt(variances))


def compute_cholesky_factor(factor: Array) -> Array:
    """Return the Cholesky factor of `factor @ factor.T`, which may be singular."""
    upper = np.asarray(np.linalg.qr(factor.T, mode="r"))
    return upper.T * np.where(np.diag(upper) < 0, -1, 1)


def compute_truncated_eigh(matrix: Array, min_eigenvalue: float = 0) -> tuple[Array, Array]:
    """Return the eigenvalues of `matrix` above `min_eigenvalue` and round-off, and vectors."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    is_kept = eigenvalues > max(min_eigenvalue, _EIGENVALUE_TOLERANCE * eigenvalues[-1])
    return eigenvalues[is_kept], eigenvectors[:, is_kept]
