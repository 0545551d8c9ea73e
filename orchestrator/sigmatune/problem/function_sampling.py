"""`sample`: the samplers on a plain Python function, with no files."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray as xr

from sigmatune._support.errors import CampaignError, InputError
from sigmatune._support.types import Array
from sigmatune.config.sections import BudgetSettings
from sigmatune.inference.mcmc.convergence import discard_warm_up
from sigmatune.inference.mcmc.sampler import Density
from sigmatune.inference.method import NoUsableRunsError
from sigmatune.inference.parameter_space import ParameterSpace
from sigmatune.problem.analysis import build_chains_dataset
from sigmatune.problem.calibrator import Calibrator, CalibratorSettings
from sigmatune.problem.registry import SamplerSpec, get_method_spec


class _SamplingSettings(CalibratorSettings):
    budget: BudgetSettings


def sample(
    function: Callable[..., Any],
    parameters: Mapping[str, Any],
    *,
    method: str = "dram",
    steps: int = 10_000,
    seed: int = 1,
    **settings: Any,
) -> xr.Dataset:
    """Draw `steps` steps from the posterior of `function`, which takes a vector of `parameters`.

    `function` returns a log likelihood, or an array of whitened residuals. Under `eppes` it is
    also given the index of the forecast. `parameters` and `settings` are as in an experiment's
    `[parameters]` and `[method]`. The result has a (chain, draw) variable for each parameter,
    without the warm-up.
    """
    tables = {"parameters": parameters, "method": settings | {"name": method}}
    config = _SamplingSettings.parse(tables | {"budget": {"steps": steps}})
    spec, space = get_method_spec(config.method), ParameterSpace(config.parameters)
    if not isinstance(spec, SamplerSpec) or not parameters:
        raise InputError("expected some parameters, and a sampler such as dram as the method.")
    start, random = space.to_constrained(space.start), np.random.default_rng(seed)
    returns_scalar = np.ndim(function(start) if spec.has_chains else function(start, 0)) == 0
    covariance_sqrt = spec.get_initial_covariance_sqrt(space.constrained_scales)
    output_kind: Any = "cost" if returns_scalar else "residuals"
    density = Density(space.compute_prior_cost, covariance_sqrt, output_kind)
    sampler = spec.create(config.method, density)
    calibrator = Calibrator(sampler, sampler.create_state(start), lambda _: random)
    call_count, step_count, draws = 1, 0, list[Array]()
    for proposal in calibrator:
        forecast = () if proposal.start_index is None else (proposal.start_index,)
        values = np.array([function(point, *forecast) for point in proposal.points], float)
        try:
            calibrator.tell(-2 * values[:, None] if values.ndim == 1 else values)
        except NoUsableRunsError:
            raise CampaignError(f"The function is not finite near {proposal.points[0]}.") from None
        draws.append(sampler.get_draws(calibrator.state))
        call_count, step_count = call_count + len(values), step_count + len(draws[-1])
        if step_count >= steps:
            break
    all_draws = np.concatenate(draws)[:steps]
    kept_draws = discard_warm_up(all_draws) if spec.has_chains else all_draws
    return build_chains_dataset(kept_draws, space.names).assign_attrs(calls=call_count)
