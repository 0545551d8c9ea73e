"""Print the CPU seconds per model day of Dinosaur 1.5.1 on Held-Suarez, excluding compilation.

    python time_dinosaur.py TRUNCATION LEVELS STEP BITS plain|fast

It uses the semi-implicit leapfrog, which is three times as fast as Dinosaur's other steppers.
"""

import sys
import time

import jax
import numpy as np

truncation, level_count, step_seconds, bits = map(int, sys.argv[1:5])
jax.config.update("jax_enable_x64", bits == 64)

from dinosaur import (  # noqa: E402  (the precision must be set first)
    coordinate_systems,
    held_suarez,
    leapfrog_utils,
    primitive_equations,
    primitive_equations_states,
    scales,
    sigma_coordinates,
    spherical_harmonic,
    time_integration,
    units,
)

transforms = {
    "plain": spherical_harmonic.RealSphericalHarmonics,
    "fast": spherical_harmonic.FastSphericalHarmonics,
}[sys.argv[5]]
grid = getattr(spherical_harmonic.Grid, f"T{truncation}")(spherical_harmonics_impl=transforms)
layers = sigma_coordinates.SigmaCoordinates.equidistant(level_count)
coords, specs = coordinate_systems.CoordinateSystem(grid, layers), units.SimUnits.from_si()
dt = specs.nondimensionalize(step_seconds * scales.units.second)
create_state, features = primitive_equations_states.isothermal_rest_atmosphere(
    coords, specs, p1=500 * scales.units.pascal
)
reference_temperatures = features["ref_temperatures"]
equations = time_integration.compose_equations(
    [
        primitive_equations.PrimitiveEquationsSigma(
            reference_temperatures, np.zeros(grid.modal_shape), coords, specs
        ),
        held_suarez.HeldSuarezForcingSigma(coords, specs, reference_temperatures),
    ]
)
step = time_integration.step_with_filters(
    leapfrog_utils.semi_implicit_leapfrog(equations, dt),
    [
        leapfrog_utils.exponential_leapfrog_step_filter(grid, dt),
        leapfrog_utils.robert_asselin_leapfrog_filter(0.05),
    ],
)
step_count = max(6, 36 * 42**2 // truncation**2)
advance = jax.jit(time_integration.repeated(step, step_count))
state = create_state(jax.random.PRNGKey(0))
state = jax.block_until_ready(advance((state, state)))
durations = []
for _ in range(3):
    start_time = time.process_time()
    state = jax.block_until_ready(advance(state))
    durations.append(time.process_time() - start_time)
if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(state)):
    raise SystemExit("the run became numerically unstable, so its time is invalid")
print(min(durations) / step_count * 86400 / step_seconds)
