"""The figure of each parameter's effect on each observation."""

from collections.abc import Sequence

import numpy as np

from sigmatune.problem.linear_response import LinearResponse, ParameterSteps, Sensitivities
from sigmatune.reporting.formatting import append_units, format_number
from sigmatune.reporting.plots.layout import MAX_LABELS, Chart, describe_truncation, shorten_label
from sigmatune.reporting.plots.matrix import draw_matrix


def plot_sensitivities(sensitivities: Sensitivities, parameter_names: Sequence[str]) -> Chart:
    """Plot a cell for each observation in `sensitivities` and each of `parameter_names`."""
    responses = dict([*sensitivities.responses.items()][:MAX_LABELS])
    magnitudes = np.array([response.magnitudes for response in responses.values()])
    shades = magnitudes / np.maximum(magnitudes.max(axis=1, keepdims=True), np.finfo(float).tiny)
    columns = np.sort(np.argsort(-shades.max(axis=0), kind="stable")[:MAX_LABELS])
    shades *= [response.is_resolved for response in responses.values()]
    figure = draw_matrix(
        shades[:, columns],
        [
            [_format_effect(response, column) for column in columns]
            for response in responses.values()
        ],
        [append_units(shorten_label(key), sensitivities.layout[key].units) for key in responses],
        [
            f"{shorten_label(parameter_names[column])} {_format_step(sensitivities.steps, column)}"
            for column in columns
        ],
    )
    caption = (
        f"The change in a {sensitivities.configuration} run when a parameter rises by the step "
        f"beside its name, by linear regression on the {sensitivities.run_count} runs nearest the "
        "estimate: signed for a single value, and else a root mean square. Shading is relative to "
        "the observation's largest. Values in parentheses are not resolved from the runs' scatter."
    )
    caption += describe_truncation(len(sensitivities.responses), len(responses), "observations")
    if len(columns) < len(parameter_names):
        caption += f" Of {len(parameter_names)} parameters, the most influential are shown."
    return Chart("sensitivities", "Sensitivities", caption, figure)


def _format_step(steps: ParameterSteps, column: int) -> str:
    """Return the step of the parameter `column`, as a factor or an increment."""
    if steps.is_logarithmic[column]:
        return f"\N{MULTIPLICATION SIGN}{format_number(np.exp(steps.sizes[column]), 3)}"
    return format_number(steps.sizes[column], 3, "+")


def _format_effect(response: LinearResponse, column: int) -> str:
    """Return the effect of the parameter `column`, in parentheses if it is not resolved."""
    effect = response.jacobian[column]
    text = format_number(response.magnitudes[column], 2)
    if len(effect) == 1:
        text = format_number(effect[0], 2, "+z")
    return text if response.is_resolved[column] else f"({text})"
