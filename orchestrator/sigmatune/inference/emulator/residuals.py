"""What the residuals at the estimate show: the error of the fit, and whether it is within noise.

The estimate minimises a sum of squares in which stated errors count as independent. Its
uncertainty is a sandwich estimate: the covariance of the errors along the Jacobian is measured,
from the spatial spectrum of the residual and from the scatter of the runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
lazy from scipy.special import chdtri, fdtrc

from sigmatune._support.types import Array
from sigmatune.inference.covariance import Covariance
from sigmatune.inference.emulator.gaussian_process import Emulator, count_independent_outputs
from sigmatune.inference.emulator.spectrum import ResidualSpectrum
from sigmatune.inference.objective import ErrorModel, ObservationErrors
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class MisfitTest:
    """A test of whether the residuals of one observation, or of all, are within their errors."""

    misfit: float
    """The mean squared residual, in units of the stated or estimated variance."""
    expected_misfit: float
    degrees_of_freedom: float
    nominal_degrees_of_freedom: float
    """Those that independent values would have."""
    noise_degrees_of_freedom: float
    """Those of the estimate of the variance."""
    significance_level: float

    @property
    def is_rejected(self) -> bool:
        """Whether the misfit is both too large for chance and materially above the noise."""
        if self.misfit < OPTIONS.min_reported_misfit * max(1, self.expected_misfit):
            return False
        # A fit is expected to absorb part of the noise, but a residual within it proves nothing.
        freedom = max(1, self.nominal_degrees_of_freedom)
        if self.misfit < chdtri(freedom, OPTIONS.resolution_probability) / freedom:
            return False
        ratio = self.misfit / self.expected_misfit
        probability = fdtrc(self.degrees_of_freedom, self.noise_degrees_of_freedom, ratio)
        return bool(probability < self.significance_level)

    @property
    def is_inconclusive(self) -> bool:
        """Whether a large misfit is accepted only for lack of power, or for the runs' scatter."""
        if self.is_rejected:
            return False
        if not self._is_noise_stated:
            return self.misfit > OPTIONS.inconclusive_misfit * max(1, self.expected_misfit)
        as_stated = replace(
            self,
            expected_misfit=min(1, self.expected_misfit),
            degrees_of_freedom=self.nominal_degrees_of_freedom,
        )
        threshold = OPTIONS.inconclusive_misfit
        if as_stated.is_rejected:
            threshold = OPTIONS.inconclusive_stated_misfit
        return self.misfit > threshold

    @property
    def is_scatter_excessive(self) -> bool:
        """Whether the runs' scatter about the emulator is materially above a stated noise."""
        return self._is_noise_stated and self.expected_misfit > OPTIONS.inconclusive_stated_misfit

    @property
    def inflation(self) -> float:
        """The factor on the error variance that a rejected fit calls for."""
        return self.misfit / self.expected_misfit if self.is_rejected else 1

    @property
    def _is_noise_stated(self) -> bool:
        return self.noise_degrees_of_freedom == OPTIONS.stated_degrees_of_freedom


@dataclass(frozen=True)
class _Block:
    """One observation's part of the fit, in units in which each value's variance is 1."""

    errors: ObservationErrors
    residual: Array
    directions: Array
    """(direction, value): its part of an orthonormal basis of the whitened Jacobian."""
    run_variance: float
    """Of one full-length run."""
    target_variance: float
    """Of the error that no number of runs averages out."""

    @cached_property
    def projection(self) -> Array:
        """The covariance along `directions` of independent errors of unit variance."""
        return self.directions * self.errors.weights @ self.directions.T

    @cached_property
    def spectrum(self) -> ResidualSpectrum | None:
        """The spectrum of the residual, if its noise is stated and it is autocorrelated."""
        if self.errors.noise is None:
            return None
        return ResidualSpectrum.estimate(self.residual, self.directions, self.errors.grid_mask)

    def project_target_error(self, inflation: float) -> Array:
        """Return the target's error covariance along `directions`, with variance `inflation`."""
        variance = inflation * self.target_variance
        if self.spectrum is None:
            return variance * self.projection
        weighted = self.directions * np.sqrt(self.errors.weights)
        return self.spectrum.project(weighted, variance, self.target_variance)


@dataclass(frozen=True)
class ResidualAnalysis:
    """The errors of an emulator's fit to the target at one point."""

    emulator: Emulator
    point: Array
    outputs: Array
    """(run, output): those of the emulator's runs."""
    target: Array
    error_model: ErrorModel
    covariance: Covariance
    """The one that whitened the emulator's residuals."""

    @cached_property
    def tests(self) -> list[MisfitTest]:
        """Of the emulator's mean: all observations together, and then each."""
        return self._test_residuals(
            [block.residual for block in self._blocks], self._relative_variance
        )

    @property
    def is_within_noise(self) -> bool:
        """Whether no test rejects the emulator's mean."""
        return not any(test.is_rejected for test in self.tests)

    def test_run(self, outputs: Array) -> list[MisfitTest]:
        """Return the same tests for the `outputs` of one full-length run at the point."""
        residual = self.covariance.whiten(outputs - self.target) / np.sqrt(self.error_model.weights)
        return self._test_residuals([residual[part] for part in self.error_model.slices], 1)

    def project_outputs(self, differences: Array) -> Array:
        """Return (row, direction): whitened `differences` (row, output) along the Jacobian."""
        directions = np.hstack([block.directions for block in self._blocks])
        return self.covariance.whiten(differences) @ directions.T

    @cached_property
    def error_variance(self) -> float:
        """The mean variance of the whitened errors along the Jacobian: about 1 if as stated."""
        total = np.add(*self._error_covariances)
        return float(np.diag(total).mean()) if len(total) else 1

    @property
    def emulator_share(self) -> float:
        """The fraction of `error_variance` that is the emulator's, which more runs reduce."""
        emulator_error = self._error_covariances[1]
        return float(np.trace(emulator_error)) / max(1, len(emulator_error)) / self.error_variance

    @property
    def gradient_share(self) -> float:
        """The most that the gradient's error adds in one direction, over `error_variance`."""
        return float(np.linalg.eigvalsh(self._gradient_error).max(initial=0)) / self.error_variance

    def build_transform(self) -> Array:
        """Return (column, column), which whitens the emulator's residuals by their errors."""
        eigenvalues, eigenvectors = np.linalg.eigh(
            np.add(*self._error_covariances) + self._gradient_error
        )
        axes, scale = eigenvectors.T @ self.basis, self.error_variance**-0.5
        return scale * np.eye(axes.shape[1]) + axes.T * (eigenvalues**-0.5 - scale) @ axes

    @cached_property
    def _relative_variance(self) -> float:
        """The emulator's variance at the point, relative to the noise of one run."""
        return (
            float(self.emulator.predict(self.point[None])[1][0])
            / self.emulator.kernel.noise_variance
        )

    @cached_property
    def basis(self) -> Array:
        """(direction, column): an orthonormal basis of the Jacobian."""
        jacobian = self.emulator.linearize(self.point)[0][1:]
        _, singular_values, right = np.linalg.svd(jacobian, full_matrices=False)
        is_kept = singular_values > max(
            OPTIONS.min_sensitivity, OPTIONS.rank_tolerance * singular_values[0]
        )
        return right[is_kept]

    @cached_property
    def _gradient_error(self) -> Array:
        """The covariance along `basis` of the error that the emulator's gradient causes.

        A wrong gradient takes part of the residual for a response, and so moves the estimate.
        """
        rows, covariance = self.emulator.linearize(self.point)
        loadings = rows[1:] @ self.basis.T
        weights = loadings / (np.sum(loadings**2, axis=0) + OPTIONS.uniform_precision)
        return (
            OPTIONS.gradient_error_weight
            * (rows[0] @ rows[0])
            * weights.T
            @ covariance[1:, 1:]
            @ weights
        )

    @cached_property
    def _blocks(self) -> list[_Block]:
        model, whiten, outputs = self.error_model, self.covariance.whiten, self.outputs
        rows = np.vstack([self.emulator.predict(self.point[None])[0], self.basis])
        weights = self.emulator.compute_run_weights(rows)
        expanded = whiten(weights @ outputs - np.outer(weights.sum(1), self.target))
        residual, directions = expanded[0] / np.sqrt(model.weights), expanded[1:]
        contrasts, shares = (
            array[-OPTIONS.max_noise_samples :]
            for array in self.emulator.build_noise_contrasts(False)
        )
        scatter = np.sum(whiten(contrasts @ outputs) ** 2, axis=0) / model.weights
        prior_count = OPTIONS.noise_prior_count
        prior = prior_count * self.emulator.kernel.noise_variance / model.weights.mean()
        blocks = []
        for errors, part in zip(model.observations, model.slices, strict=True):
            squares = float(scatter[part].sum())
            count = float(shares.sum()) * len(errors.weights) + prior_count
            # What the runs have not measured is attributed to the target.
            measured, run_share = squares / count, float(model.max_run_shares[part].mean())
            run_share = run_share if errors.noise is None else min(run_share, measured)
            # Whatever is stated, the target is a time mean with as much weather as a run.
            target_variance = max(1 - run_share, measured / errors.target_length)
            run_variance = float(squares + prior) / count
            blocks.append(
                _Block(errors, residual[part], directions[:, part], run_variance, target_variance)
            )
        return blocks

    @cached_property
    def _pure_contrasts(self) -> tuple[Array, Array]:
        """Contrasts without the lack of fit, which would pass for noise along the Jacobian."""
        contrasts, shares = self.emulator.build_noise_contrasts(for_every_component=True)
        count = max(OPTIONS.min_pure_samples, int(np.sum(shares > OPTIONS.min_pure_share)))
        return contrasts[-count:], shares[-count:]

    @cached_property
    def _noise_samples(self) -> Array:
        return self._pure_contrasts[0] @ self.emulator.residuals

    @cached_property
    def _noise_correlation(self) -> float:
        """How many outputs of a run's noise are equivalent to one that is independent."""
        count = self.emulator.output_count
        if len(self._noise_samples) < OPTIONS.min_noise_samples:
            return 1
        return max(1, count / count_independent_outputs(self._noise_samples, count))

    @cached_property
    def _error_covariances(self) -> tuple[Array, Array]:
        """Those of the target's error and of the emulator's, along the basis of the Jacobian."""
        blocks, (overall, *tests) = self._blocks, self.tests
        # An excess that no single observation accounts for is shared by all.
        shared = overall.inflation
        target_error = np.sum([
            block.project_target_error(test.inflation if test.is_rejected else shared)
            for block, test in zip(blocks, tests, strict=True)
        ], axis=0)  # fmt: skip
        run_error = np.sum([block.run_variance * block.projection for block in blocks], axis=0)
        if self._noise_correlation > OPTIONS.min_noise_correlation and len(run_error):
            samples = self._noise_samples @ self.basis.T
            measured = _shrink_scatter(samples, float(self._pure_contrasts[1].sum()), run_error)
            stated = np.sum([block.target_variance * block.projection for block in blocks], axis=0)
            ratio = np.mean([1 / block.errors.target_length for block in blocks])
            target_error = _compute_envelope(target_error, stated + ratio * (measured - run_error))
            run_error = measured
        return target_error, self._relative_variance * run_error

    def _limit_degrees_of_freedom(self) -> tuple[float, float]:
        """Return the most degrees of freedom of a misfit, and those of the noise's estimate."""
        if not self.covariance.window_count:
            return OPTIONS.stated_degrees_of_freedom, OPTIONS.stated_degrees_of_freedom
        if self.emulator.build_noise_contrasts(False)[1].sum() < OPTIONS.min_noise_samples:
            return OPTIONS.unmeasured_degrees_of_freedom
        freedom = self.covariance.window_count / OPTIONS.windows_per_degree_of_freedom
        return (min(freedom, OPTIONS.max_estimated_degrees_of_freedom),) * 2

    def _test_residuals(self, residuals: Sequence[Array], run_count: float) -> list[MisfitTest]:
        """Test the blocks' `residuals`, which hold `run_count` times the variance of one run."""
        rows = []
        for block, residual in zip(self._blocks, residuals, strict=True):
            size = len(residual)
            # The fit absorbs the target's error along the Jacobian, but not a new run's noise.
            freedom = max(
                size - float(np.sum(block.directions**2)), OPTIONS.min_free_fraction * size
            )
            expected = freedom * block.target_variance + size * run_count * block.run_variance
            correlation = max(
                self._noise_correlation, block.spectrum.correlation if block.spectrum else 1
            )
            rows.append(
                (float(residual @ residual), expected, size, freedom, freedom / correlation)
            )
        max_freedom, noise_freedom = self._limit_degrees_of_freedom()
        tests: list[MisfitTest] = []
        for squares, expected, size, nominal, independent in np.vstack(
            [np.sum(np.array(rows), axis=0), np.array(rows)]
        ).tolist():
            level = OPTIONS.significance_level / (len(rows) if tests else 1)
            freedom = max(
                1, min(nominal, OPTIONS.min_degrees_of_freedom), min(independent, max_freedom)
            )
            tests.append(
                MisfitTest(squares / size, expected / size, freedom, nominal, noise_freedom, level)
            )
        return tests


def _shrink_scatter(samples: Array, sample_count: float, shape: Array) -> Array:
    """Return the covariance of `samples`, shrunk towards a multiple of the matrix `shape`."""
    scatter, size = samples.T @ samples, len(shape)
    level = (np.trace(scatter) / np.trace(shape) + 1) / (sample_count + 1)
    return (scatter + size * level * shape) / (sample_count + size)


def _compute_envelope(first: Array, second: Array) -> Array:
    """Return a covariance that is at least both `first` and `second` in every direction."""
    eigenvalues, eigenvectors = np.linalg.eigh(second - first)
    return first + eigenvectors * np.maximum(eigenvalues, 0) @ eigenvectors.T
