"""How an experiment's long runs may be shortened, warm-started and divided into time windows."""

from dataclasses import replace
from datetime import timedelta

from sigmatune._support.durations import to_model_time
from sigmatune._support.names import LONG
from sigmatune.config.configuration import Configuration
from sigmatune.config.experiment import Experiment
from sigmatune.inference.inverse_problem import RunLengths
from sigmatune.inference.options import OPTIONS
from sigmatune.model import ExternalModel, InProcessModel, Run

SECONDS_PER_YEAR = 365 * 86400


def find_run_lengths(experiment: Experiment, output_count: int) -> RunLengths:
    """Return the lengths and windows that `experiment`'s model and observations allow."""
    configuration = experiment.configurations[LONG]
    if configuration.parts:
        return RunLengths()
    model, length = configuration.model, configuration.averaging_length
    year_count = length / SECONDS_PER_YEAR if isinstance(model.step, timedelta) else 0
    has_whole_years = year_count >= 1 and year_count % 1 == 0 and not model.can_warm_start
    if any(spec.statistic != "mean" or spec.function for spec in configuration.observe):
        return RunLengths()  # such a statistic of a run is not the mean of those of its parts
    if has_whole_years:  # whole years keep a seasonal cycle out of the means
        part_count = round(year_count)
    elif any(spec.months or spec.by != "period" for spec in configuration.observe):
        return RunLengths()
    else:
        part_count = _count_parts(experiment)
    fractions = {1.0}
    # A formula of means, such as a covariance, depends on the period unless that is years long.
    if (has_whole_years or all(spec.is_linear_in_time for spec in configuration.observe)) and (
        not isinstance(model, ExternalModel)
        or min(model.list_trial_lengths(configuration.build_run())) < configuration.length
    ):
        fractions |= {
            max(1, round(fraction * part_count)) / part_count
            for fraction in OPTIONS.length_fractions
        }
    has_windows = 1 < part_count <= OPTIONS.max_window_values / output_count
    is_stationary = has_whole_years or model.can_warm_start
    return RunLengths(
        sorted(fractions), model.can_warm_start, is_stationary, part_count if has_windows else 1
    )


def shorten_run(configuration: Configuration, run: Run, fraction: float) -> Run:
    """Return `run` of `configuration`, averaged over `fraction` of its period.

    If its model can be warm-started, the spin-up is shortened too, as later rounds continue it.
    """
    step, discard = to_model_time(configuration.model.step), configuration.discard or 0
    if configuration.model.can_warm_start:
        discard = step * round(fraction * discard / step)
    length = discard + step * round(fraction * configuration.averaging_length / step)
    return replace(
        run, length=length, discard=discard, keep_states=configuration.model.can_warm_start
    )


def _count_parts(experiment: Experiment) -> int:
    """Return into how many equal parts the model is known to be able to divide a long run."""
    configuration, truth = experiment.configurations[LONG], experiment.truth_configuration
    model = configuration.model
    step_count = round(configuration.averaging_length / to_model_time(model.step))
    is_divisible = isinstance(model, InProcessModel) or model.can_warm_start
    if experiment.truth and (is_divisible or type(truth.model) is type(model)):
        # Only windows as long as the truth's can be pooled with them.
        count = (
            experiment.truth_window_count * configuration.averaging_length / truth.averaging_length
        )
        return round(count) if count % 1 == 0 and step_count % count == 0 else 1
    if not is_divisible:
        return 1
    return next(
        count for count in range(OPTIONS.max_window_count, 0, -1) if step_count % count == 0
    )
