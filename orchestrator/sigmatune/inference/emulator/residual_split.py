"""Whether a residual has a pattern that the parameters can produce anywhere.

At a local minimum of a perfect model, the residual is the difference between two of the model's
own outputs, so it lies in the span of the runs' differences. An error of the model seldom does.
That holds however wrong the emulator is between the runs.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
lazy from scipy.special import fdtrc

from sigmatune.inference.emulator.residuals import MisfitTest, ResidualAnalysis
from sigmatune.inference.options import OPTIONS


@dataclass(frozen=True)
class ResidualSplit:
    """Shares of the squared residual. The rest lies along the Jacobian, where a bound holds it."""

    nonlinear_share: float
    """In the `nonlinear_count` further patterns in which the runs differ by more than noise."""
    nonlinear_count: int
    unreachable_share: float
    """In the `unreachable_count` directions in which no run differs from another."""
    unreachable_count: int
    unreachable_test: MisfitTest
    """The test of all observations, had the whole residual the size that it has there."""

    @classmethod
    def compute(cls, analysis: ResidualAnalysis) -> Self:
        """Split the residual of the emulator's mean at the point of `analysis`."""
        emulator, basis, test = analysis.emulator, analysis.basis, analysis.tests[0]
        residual, count = emulator.predict(analysis.point[None])[0][0], emulator.output_count
        anomalies = emulator.residuals - emulator.residuals.mean(0)
        _, singular_values, patterns = np.linalg.svd(
            anomalies - anomalies @ basis.T @ basis, full_matrices=False
        )
        # The largest singular value of a matrix of noise, which is at least as large as stated.
        variance = max(float(analysis.error_model.weights.mean()), emulator.kernel.noise_variance)
        noise_level = np.sqrt(variance) * (np.sqrt(len(anomalies)) + np.sqrt(count))
        patterns = patterns[singular_values > noise_level]
        linear_share, nonlinear_share = (
            float(np.sum((rows @ residual) ** 2) / (residual @ residual + OPTIONS.jitter))
            for rows in (basis, patterns)
        )
        share = max(1 - linear_share - nonlinear_share, OPTIONS.jitter)
        unreachable_count = count - len(basis) - len(patterns)
        misfit = test.misfit * share * (count - len(basis)) / max(1, unreachable_count)
        return cls(
            nonlinear_share, len(patterns), share, unreachable_count, replace(test, misfit=misfit)
        )

    @property
    def is_unreachable(self) -> bool:
        """Whether most of the residual, and more than noise, is in patterns that no run changed."""
        is_dominant = self.unreachable_share > OPTIONS.min_dominant_share
        return is_dominant and self.unreachable_test.is_rejected

    @property
    def suggests_local_minimum(self) -> bool:
        """Whether all but noise is in the nonlinear patterns, which are too few to explain that."""
        if self.nonlinear_share < OPTIONS.min_dominant_share or self.unreachable_test.is_rejected:
            return False
        ratio = self.nonlinear_share / self.unreachable_share
        ratio *= self.unreachable_count / self.nonlinear_count
        probability = fdtrc(self.nonlinear_count, self.unreachable_count, ratio)
        return bool(probability < OPTIONS.significance_level)
