"""The fit of short runs, on forecasts that are known functions of the parameters."""

import numpy as np
import pytest

from sigmatune.config.parameters import Parameter
from sigmatune.inference.auto.short_search import ShortSearch
from sigmatune.inference.inverse_problem import InverseProblem
from sigmatune.inference.kalman.uki import SigmaPointDesign
from sigmatune.inference.parameter_space import ParameterSpace


@pytest.mark.parametrize("start", [[2, 2, 20, 20], [70, 30, 30, 30]])
def test_short_rounds_follow_a_narrow_curved_valley(start):
    """Tendencies are linear in two rates and in their products with two amplitudes."""
    random = np.random.default_rng(0)
    patterns = random.normal(size=64) + 0.02 * random.normal(size=(5, 64))

    def compute_forecasts(points):
        first, second, a, b = points.T
        return np.column_stack([1 / first, 1 / second, a / first, b / first, b / second]) @ patterns

    truth = np.array([40, 4, 60, 10])
    parameters = {
        name: Parameter(start=value, lower=lower)
        for name, value, lower in zip("abcd", start, (1, 1, 0, 0), strict=True)
    }
    target = compute_forecasts(truth[None])
    problem = InverseProblem(ParameterSpace(parameters), target[0], None, target, np.zeros(64, int))
    search = ShortSearch(problem, SigmaPointDesign())
    state = search.create_state(problem.space.start_values)
    while not state.is_finished:
        points = search.propose_values(state, random)
        state = search.tell(state, points, compute_forecasts(points)[:, None])
    assert state.estimate.values == pytest.approx(truth, rel=1e-3)
    assert state.round_count <= 20


def test_bias_of_all_start_states_is_in_the_short_fits_error():
    """Twenty start states share a smooth bias, most of which the one parameter absorbs."""
    x, random = np.linspace(0, 1, 64), np.random.default_rng(0)
    target = x + 0.02 * np.sin(3 * np.pi * x) + random.normal(0, 0.001, (20, 64))
    space = ParameterSpace({"a": Parameter(start=0.5, sd=0.25)})
    problem = InverseProblem(space, target[0], None, target, np.zeros(64, int))
    search = ShortSearch(problem, SigmaPointDesign())
    state = search.create_state(space.start_values)
    while not state.is_finished:
        points = search.propose_values(state, random)
        state = search.tell(state, points, np.repeat((points * x)[:, None], state.start_count, 1))
    error = abs(state.estimate.values.item() - 1)
    assert 0.005 < error < 2 / abs(state.estimate.precision_sqrt.item())
