"""Keeping held-out observations, which have `weight = 0`, from the methods.

The run store has every observation. A method gets only the fitted ones, through these functions.
"""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from sigmatune._support.types import Array
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.observations.vectors import get_observation_indices


def select_fitted_target(experiment: Experiment, target: Target) -> Target:
    """Return `target` without the observations that `experiment` holds out."""
    observations = {
        name: {
            label: series
            for label, series in layout.items()
            if label not in _get_held_out_labels(experiment, name)
        }
        for name, layout in target.observations.items()
    }
    return replace(target, observations=observations)


def select_fitted_outputs(
    experiment: Experiment, target: Target, configuration: str, outputs: Array
) -> Array:
    """Return the fitted part of `outputs`, whose last axis is `target`'s for `configuration`."""
    return outputs.compress(find_fitted_outputs(experiment, target, configuration), axis=-1)


def find_fitted_outputs(
    experiment: Experiment, target: Target, configuration: str
) -> NDArray[np.bool_]:
    """Return which of `target`'s outputs for `configuration` are fitted."""
    layout = target.observations[configuration]
    held_out_labels = _get_held_out_labels(experiment, configuration)
    is_fitted = np.array([label not in held_out_labels for label in layout])
    return is_fitted[get_observation_indices(layout)]


def _get_held_out_labels(experiment: Experiment, name: str) -> set[str]:
    """Return the held-out labels of the configuration `name`, which `experiment` may lack."""
    configuration = experiment.configurations.get(name)
    return (
        {spec.label for spec in configuration.observe if spec.is_held_out}
        if configuration
        else set()
    )
