"""The base adapter of the small chaotic systems, and their compiled Runge-Kutta integrator."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from sigmatune.model import Array, InProcessModel, Result, Run, Series, Settings, jit_inline
from sigmatune_models.arrays import UNSUPPORTED_OBSERVE_KEYS, evaluate_observation

type Kernel = Callable[[Array, Array, Array], None]
"""A function of one member's (state, parameters, out) that writes its result to `out`."""


class Batch(NamedTuple):
    """The inputs and outputs of one integration of several members."""

    states: Array
    """Shape (member, variable). Advanced in place."""
    parameters: Array
    """Shape (member, parameter), in the order of `System.default_parameters`."""
    noise_amplitudes: Array
    """Shape (member,). The amplitude of the white noise that is added to every variable."""
    seeds: NDArray[np.uint32]
    time_step: float
    spin_up_steps: int
    window_steps: int
    is_instantaneous: bool
    """Whether `statistics` are values at the end of each window, rather than means over it."""
    statistics: Array
    """Shape (member, window, statistic). Must be zero on entry."""
    window_end_states: Array
    """Shape (member, window, variable). The window axis is empty if no states are kept."""


@jit_inline
def integrate_rk4(compute_tendency: Kernel, compute_statistics: Kernel, batch: Batch) -> None:
    """Advance `batch` by the classical Runge-Kutta scheme, with Euler-Maruyama noise."""
    size, dt, window_steps = batch.states.shape[1], batch.time_step, batch.window_steps
    stage_state, tendency, tendency_sum = np.empty(size), np.empty(size), np.empty(size)
    sample = np.empty(batch.statistics.shape[2])
    first_sampled_step = window_steps - 1 if batch.is_instantaneous else 0
    for member in range(len(batch.states)):
        state, parameters = batch.states[member], batch.parameters[member]
        means = batch.statistics[member]
        noise_sd = batch.noise_amplitudes[member] * np.sqrt(dt)
        if noise_sd:
            np.random.seed(batch.seeds[member])
        for window in range(len(means)):
            for step in range(-batch.spin_up_steps if window == 0 else 0, window_steps):
                compute_tendency(state, parameters, tendency_sum)
                for i in range(size):
                    stage_state[i] = state[i] + dt / 2 * tendency_sum[i]
                for stage_dt in (dt / 2, dt):
                    compute_tendency(stage_state, parameters, tendency)
                    for i in range(size):
                        tendency_sum[i] += 2 * tendency[i]
                        stage_state[i] = state[i] + stage_dt * tendency[i]
                compute_tendency(stage_state, parameters, tendency)
                for i in range(size):
                    state[i] += dt / 6 * (tendency_sum[i] + tendency[i])
                for i in range(size if noise_sd else 0):
                    state[i] += noise_sd * np.random.standard_normal()
                if step >= first_sampled_step:
                    compute_statistics(state, parameters, sample)
                    for i in range(len(sample)):
                        means[window, i] += sample[i] / (window_steps - first_sampled_step)
            if batch.window_end_states.shape[1]:
                batch.window_end_states[member, window] = state


class SystemSettings(Settings):
    step: float = Field(0.01, gt=0)


class System[S: SystemSettings](InProcessModel[S]):
    """A differential equation, observed through statistics of its state.

    A parameter named `noise` is the amplitude of additive white noise.
    """

    unsupported_observe_keys = UNSUPPORTED_OBSERVE_KEYS

    @property
    @abstractmethod
    def default_parameters(self) -> Mapping[str, float]:
        """The value of each parameter that a run does not set."""

    @property
    @abstractmethod
    def statistic_sizes(self) -> Mapping[str, int]:
        """The number of components of each statistic, in the integrator's order."""

    @abstractmethod
    def draw_initial_state(self, rng: np.random.Generator) -> Array:
        """Return a state vector drawn with `rng`."""

    @abstractmethod
    def integrate_batch(self, batch: Batch) -> None:
        """Advance `batch.states` in place, and fill its statistics and window end states."""

    @property
    def step(self) -> float:
        return self.settings.step

    @property
    def parameter_names(self) -> Sequence[str]:
        return list(self.default_parameters)

    @property
    def variables(self) -> Sequence[str]:
        return list(self.statistic_sizes)

    def read_default(self, name: str, paths: Mapping[str, str]) -> float | None:
        return self.default_parameters.get(name)

    def simulate(self, runs: Sequence[Run]) -> list[Result]:
        states = np.array([self._get_initial_state(run) for run in runs], float)
        parameters = self._build_parameter_matrix([run.parameters for run in runs])
        batch = self._run_batch(runs[0], states, parameters, [run.seed for run in runs])
        sizes = self.statistic_sizes
        columns = np.split(batch.statistics, np.cumsum([*sizes.values()])[:-1], axis=2)
        statistics = dict(zip(sizes, columns, strict=True))
        period = None
        if runs[0].windows > 1 and not runs[0].instantaneous:
            period = {name: values.mean(1, keepdims=True) for name, values in statistics.items()}
        observed = {
            spec.label: evaluate_observation(statistics, spec, period_variables=period)
            for spec in runs[0].observe
        }
        return [
            Result(
                {label: Series(values[member], axes) for label, (values, axes) in observed.items()},
                end_states.tolist(),
            )
            for member, end_states in enumerate(batch.window_end_states)
        ]

    def stepper(
        self, parameters: Sequence[Mapping[str, float]], length: float
    ) -> Callable[[Array], Array]:
        matrix, template = self._build_parameter_matrix(parameters), Run({}, length, None, [], 0)

        def advance_states(states: Array) -> Array:
            _, member_count, variable_count = states.shape
            rows = states.reshape(-1, variable_count).copy()
            batch = self._run_batch(template, rows, matrix.repeat(member_count, axis=0), None)
            return batch.states.reshape(states.shape)

        return advance_states

    @cached_property
    def _state_size(self) -> int:
        return len(self.draw_initial_state(np.random.default_rng(0)))

    def _get_initial_state(self, run: Run) -> Sequence[float]:
        """Return the leading variables of `run.start`, completed by a draw from `run.seed`."""
        given = run.start[: self._state_size] if isinstance(run.start, list) else []
        if len(given) == self._state_size:
            return given
        return [*given, *self.draw_initial_state(np.random.default_rng(run.seed))[len(given) :]]

    def _build_parameter_matrix(self, parameters: Sequence[Mapping[str, float]]) -> Array:
        """Return `parameters`, completed by the defaults, with shape (member, parameter)."""
        defaults = self.default_parameters.items()
        rows = [[row.get(name, default) for name, default in defaults] for row in parameters]
        return np.array(rows, float)

    def _run_batch(
        self, template: Run, states: Array, parameters: Array, seeds: Sequence[int] | None
    ) -> Batch:
        """Integrate `states` over the windows of `template`, without noise if `seeds` is None."""
        names, member_count = [*self.default_parameters], len(states)
        noise_amplitudes = np.zeros(member_count)
        if seeds is not None and "noise" in names:
            noise_amplitudes[:] = parameters[:, names.index("noise")]
        spin_up_steps = round((template.discard or 0) / self.step)
        statistic_count = sum(self.statistic_sizes.values())
        kept_state_count = template.windows if template.keep_states else 0
        batch = Batch(
            states=states,
            parameters=parameters,
            noise_amplitudes=noise_amplitudes,
            seeds=np.array(seeds or [0] * member_count, np.uint32),
            time_step=self.step,
            spin_up_steps=spin_up_steps,
            window_steps=(round(template.length / self.step) - spin_up_steps) // template.windows,
            is_instantaneous=template.instantaneous,
            statistics=np.zeros((member_count, template.windows, statistic_count)),
            window_end_states=np.empty((member_count, kept_state_count, states.shape[1])),
        )
        self.integrate_batch(batch)
        return batch
