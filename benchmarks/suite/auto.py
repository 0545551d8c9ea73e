"""`auto` on a problem of the suite, given only starts, bounds and the stated noise."""

import numpy as np

from sigmatune import Calibrator
from suite.peers import Trial


def run_auto(trial: Trial, batch_fraction: float | None = None) -> None:
    """Run the default method, with `method.members` = `batch_fraction` (N + 1) if that is given."""
    problem = trial.problem
    rows = zip(problem.start.tolist(), problem.lower.tolist(), problem.upper.tolist(), strict=True)
    parameters = {
        f"p{index}": {"start": start, "lower": lower, "upper": upper}
        for index, (start, lower, upper) in enumerate(rows)
    }
    settings = {"members": round(batch_fraction * (len(parameters) + 1))} if batch_fraction else {}
    seed = int(trial.generator.integers(2**31))
    calibrator = Calibrator.from_target(parameters, problem.target, 1, seed=seed, **settings)
    for proposal in calibrator:
        if len(proposal.points) > trial.remaining_runs:
            break
        calibrator.tell([problem.simulate(values, trial.generator) for values in proposal.points])
        trial.run_count += len(proposal.points)
        trial.answers.append((trial.run_count, calibrator.result.estimate))
    result = calibrator.conclude()
    trial.stop_reason, trial.sd = (
        result.stop_reason or "budget",
        np.sqrt(np.diag(result.covariance)),
    )
    trial.codes = [diagnostic.code for diagnostic in result.diagnostics]
