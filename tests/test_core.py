"""The Fortran core, tested through its namelist and files."""

import re
import signal
from dataclasses import replace

import numpy as np
import pytest
import xarray as xr

from sigmatune.execution.sites import Site
from sigmatune.model import load_model
from sigmatune.worker.attempt import create_toolchain
from sigmatune_models.held_suarez import build
from sigmatune_models.held_suarez.ranks import Grid
from support import core

SMALL_RUN = {
    "truncation": 21,
    "levels": 11,
    "dtime": 1800.0,
    "pertlim": 1e-2,
    "fincl": ["T", "U", "VT"],
}


def compute_global_mean(field, history):
    """Return the area-weighted mean of `field` for each record of `history`."""
    return field.weighted(history.gw).mean([axis for axis in field.dims if axis != "time"]).values


@pytest.mark.parametrize(("precision", "tolerance"), [("double", 1e-11), ("single", 3e-5)])
@pytest.mark.parametrize("truncation", [5, 10, 21, 42, 85, 170])
def test_transform_round_trip_preserves_resolved_fields(
    core_executables, tmp_path, precision, tolerance, truncation
):
    nlat = 2 * Grid(truncation, 3, precision).pair_count
    lon, lat, sigma = core.compute_coordinates(nlat, 3)
    cos, sin = np.cos(lat), np.sin(lat)
    # The highest zonal and meridional harmonics; a tilted rotation; a divergent wind.
    zonal = np.polynomial.legendre.Legendre.basis(truncation)(sin)
    fields = {
        "T": 250
        + 9 * sigma * cos**truncation * np.sin(truncation * lon + 1)
        + 5 * zonal
        + cos * sin * np.cos(lon),
        "U": 20 * cos + 7 * sigma * sin * np.cos(lon) - 3 * np.sin(lon),
        "V": -7 * sigma * np.sin(lon) - 3 * sin * np.cos(lon) + 2 * cos,
        "PS": 1e5 * np.exp(0.05 * cos**2 * np.cos(2 * lon)),
    }
    initial = core.write_initial_file(tmp_path / "initial.nc", (3, nlat, 2 * nlat), **fields)
    grid = {"truncation": truncation, "levels": 3, "fincl": ["T", "U", "V"]}
    core.run_core(core_executables[precision], tmp_path, ncdata=initial, **grid)
    result = core.read_history(tmp_path)
    assert np.radians(result.lat.values) == pytest.approx(lat[:, 0], abs=1e-13)
    for name, values in fields.items():
        assert np.abs(result[name].values[0] - values).max() < 30 * tolerance * np.abs(values).max()


def test_balanced_jet_is_steady_without_forcing(core_executables, tmp_path):
    initial = core.write_baroclinic_jet(tmp_path / "initial.nc", 64, 15)
    namelist = {"stop_step": 216, "snapshot_steps": 216, "fincl": ["U", "V"], "eul_hdif_coef": 0.0}
    core.run_core(
        core_executables["double"], tmp_path, ncdata=initial, levels=15, **namelist, **core.UNFORCED
    )
    end = core.read_history(tmp_path).isel(time=0)
    assert float(abs(end.U - xr.load_dataset(initial).U).max()) < 0.3
    assert float(abs(end.PS - 1e5).max()) < 20
    assert float(end.U.std("lon").max()) < 1e-9


def test_baroclinic_wave_matches_dinosaur(core_executables, tmp_path):
    minima = core.simulate_baroclinic_wave(core_executables["single"], tmp_path)
    assert minima == pytest.approx(core.DINOSAUR_WAVE_MINIMA, abs=0.25)


def test_mass_energy_and_angular_momentum_are_conserved_without_forcing(core_executables, tmp_path):
    lon, lat, sigma = core.compute_coordinates(32, 11)
    initial = core.write_initial_file(
        tmp_path / "initial.nc",
        (11, 32, 64),
        U=20 * np.cos(lat),
        V=0.0,
        T=240 + 30 * sigma * np.cos(lat) ** 2 + 4 * np.cos(lat) ** 3 * np.cos(3 * lon),
        PS=1e5,
    )
    namelist = SMALL_RUN | {
        "dtime": 300.0,
        "stop_step": 576,
        "snapshot_steps": 12,
        "fincl": ["T", "U", "V"],
    }
    inviscid = {"eul_hdif_coef": 0.0, "eul_tfilt_eps": 0.005, "mass_fixer": False}
    core.run_core(
        core_executables["double"],
        tmp_path,
        ncdata=initial,
        **namelist,
        **inviscid,
        **core.UNFORCED,
    )
    history = core.read_history(tmp_path)
    moment_arm = core.EARTH_RADIUS * np.cos(np.radians(history.lat))
    kinetic = compute_global_mean(history.PS * (history.U**2 + history.V**2) / 2, history)
    energy = kinetic + compute_global_mean(history.PS * core.SPECIFIC_HEAT * history["T"], history)
    relative = compute_global_mean(history.PS * moment_arm * history.U, history)
    momentum = relative + compute_global_mean(
        history.PS * moment_arm**2 * core.ROTATION_RATE, history
    )
    assert np.ptp(compute_global_mean(history.PS, history)) < 0.1
    assert np.ptp(energy) < 0.02 * np.ptp(kinetic)
    assert np.ptp(momentum) < 0.02 * np.ptp(relative)


def test_forcing_matches_the_held_suarez_formula(core_executables, tmp_path):
    """Over one very short step the dynamics cancel between a forced and an unforced run."""
    _, lat, sigma = core.compute_coordinates(64, 30)
    fields = {"U": 10 * np.cos(lat), "V": 0.0, "T": 250.0, "PS": 9e4}
    initial = core.write_initial_file(tmp_path / "initial.nc", (30, 64, 128), **fields)
    namelist = {
        "ncdata": initial,
        "dtime": 1.0,
        "stop_step": 1,
        "snapshot_steps": 1,
        "fincl": ["T", "U"],
    }
    values = {
        "efolda": 20,
        "efolds": 2,
        "efoldf": 3,
        "delta_T_y": 45,
        "delta_theta_z": 15,
        "t00": 1,
    }
    forcing = {f"held_suarez_{name}": float(value) for name, value in values.items()}
    core.run_core(core_executables["double"], tmp_path / "on", **namelist, **forcing)
    core.run_core(core_executables["double"], tmp_path / "off", **namelist, forced=False)
    change = (core.read_history(tmp_path / "on") - core.read_history(tmp_path / "off")).mean(
        "lon"
    ) * 86400

    boundary_weight, p = np.maximum(0, (sigma - 0.7) / 0.3), 0.9 * sigma
    equilibrium = 315 - 45 * np.sin(lat) ** 2 - 15 * np.log(p) * np.cos(lat) ** 2
    rate = 1 / 20 + (1 / 2 - 1 / 20) * boundary_weight * np.cos(lat) ** 4
    heating = rate * (equilibrium * p ** (core.GAS_CONSTANT / core.SPECIFIC_HEAT) - 250)
    assert change["T"].values[0] == pytest.approx(heating[..., 0], abs=1e-3)
    assert change.U.values[0] == pytest.approx(
        (-boundary_weight / 3 * fields["U"])[..., 0], abs=1e-3
    )


@pytest.mark.parametrize(
    ("precision", "decomposition"),
    [
        ("double", {"groups": 2}),
        ("single", {"team": 2}),
        ("double", {"team": 3, "levels": 16}),  # a vector, or with AVX-512 a rank, has no level
        ("double", {"groups": 3, "team": 2, "shared_memory": False}),
        ("double", {"groups": 4, "team": 3, "shared_memory_ranks": 5}),  # nodes split the levels
        # More groups than latitude pairs or wavenumbers.
        ("single", {"groups": 9, "team": 2, "shared_memory_ranks": 9, "truncation": 7}),
    ],
    ids=str,
)
def test_results_are_bit_identical_for_any_decomposition(
    core_executables, tmp_path, precision, decomposition
):
    namelist = SMALL_RUN | {"stop_step": 14, "snapshot_steps": 7, "mean_steps": 14, "levels": 19}
    namelist |= {"cam_snapshots": True, "final_restart": True} | decomposition
    serial = namelist | {"groups": 1, "team": 1}
    core.run_core(core_executables[precision], tmp_path / "serial", **serial)
    core.run_core(core_executables[precision], tmp_path / "parallel", **namelist)
    for name in ("h0.000000014.nc", "h1.000000007.nc", "h1.000000014.nc", "restart.nc"):
        expected, actual = (
            xr.load_dataset(tmp_path / run / name, decode_cf=False)
            for run in ("serial", "parallel")
        )
        xr.testing.assert_identical(actual, expected)


def test_snapshots_do_not_change_the_run(core_executables, tmp_path):
    namelist = SMALL_RUN | {"levels": 16, "stop_step": 12, "mean_steps": 12, "cam_snapshots": True}
    means = []
    for snapshot_steps in (0, 3):
        directory = tmp_path / str(snapshot_steps)
        core.run_core(
            core_executables["double"], directory, **namelist, snapshot_steps=snapshot_steps
        )
        means.append(xr.load_dataset(directory / "h0.000000012.nc", decode_cf=False))
    xr.testing.assert_identical(*means)


def test_nodes_with_different_levels_exchange_no_fourier_coefficients(core_executables, tmp_path):
    namelist = SMALL_RUN | {"levels": 30, "stop_step": 3, "profile": True, "shared_memory_ranks": 2}
    logs = [
        core.run_core(core_executables["single"], tmp_path, **namelist, **decomposition)
        for decomposition in ({"groups": 2, "team": 2}, {"groups": 4})
    ]
    by_level, by_latitude = (sum(map(float, re.findall(r" bytes +(\S+)", log))) for log in logs)
    assert 0 < by_level < by_latitude / 3


@pytest.mark.parametrize("precision", ["single", "double"])
@pytest.mark.parametrize("decomposition", [{}, {"groups": 2}, {"team": 2}], ids=str)
def test_restarted_run_is_bit_identical_to_uninterrupted_run(
    core_executables, tmp_path, precision, decomposition
):
    namelist = SMALL_RUN | decomposition | {"truncation": 10, "levels": 16}
    namelist |= {"mean_start": 10, "mean_steps": 90, "snapshot_steps": 90}
    core.run_core(
        core_executables[precision], tmp_path / "uninterrupted", **namelist, stop_step=100
    )
    core.run_core(
        core_executables[precision],
        tmp_path / "first",
        **namelist,
        stop_step=37,
        final_restart=True,
    )
    restart = "../first/restart.nc"
    core.run_core(
        core_executables[precision],
        tmp_path / "resumed",
        **namelist,
        stop_step=100,
        restart_file=restart,
    )
    for name in ("h0.000000100.nc", "h1.000000100.nc"):
        assert (tmp_path / "resumed" / name).read_bytes() == (
            tmp_path / "uninterrupted" / name
        ).read_bytes()


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGUSR1])
def test_signal_writes_a_restart_that_resumes_bit_for_bit(
    core_executables, tmp_path, signal_number
):
    namelist = SMALL_RUN | {"stop_step": 6000, "mean_steps": 6000}
    process = core.start_core(
        core_executables["single"], tmp_path / "first", **namelist, restart_seconds=0.05
    )
    assert "restart on day" in process.stdout.readline()
    process.send_signal(signal_number)
    process.communicate()
    assert process.returncode == 143
    core.run_core(
        core_executables["single"],
        tmp_path / "resumed",
        **namelist,
        restart_file="../first/restart.nc",
    )
    core.run_core(core_executables["single"], tmp_path / "uninterrupted", **namelist)
    xr.testing.assert_identical(
        *(core.read_history(tmp_path / n, "h0") for n in ("resumed", "uninterrupted"))
    )


def test_mass_does_not_drift_in_single_precision(core_executables, tmp_path):
    core.run_core(
        core_executables["single"], tmp_path, **SMALL_RUN, stop_step=4800, snapshot_steps=480
    )
    history = core.read_history(tmp_path)
    assert compute_global_mean(history.PS, history) == pytest.approx(1e5, abs=0.1)


def test_seed_determines_the_initial_perturbation(core_executables, tmp_path):
    for name, seed in (("a", 1), ("again", 1), ("b", 2)):
        core.run_core(core_executables["double"], tmp_path / name, **SMALL_RUN, seed=seed)
    a, again, b = (core.read_history(tmp_path / name)["T"] for name in ("a", "again", "b"))
    assert a.equals(again)
    assert float(abs(a - b).mean()) > 0.1


@pytest.mark.parametrize(
    ("namelist", "expected_kind", "expected_message"),
    [
        ({"dtime": 14400.0, "stop_step": 3000}, "unstable", "numerically unstable on day"),
        ({"held_suarez_efolda": 0.0}, "failed", "held_suarez_efolda must be positive"),
        ({"fincl": ["Q"]}, "failed", "unknown history field Q"),
        ({"trunkation": 21}, "failed", "trunkation"),
        ({"restart_file": "unstable.nc"}, "failed", "unstable.nc: cannot open"),
    ],
)
def test_adapter_classifies_errors_by_code(
    core_executables, tmp_path, namelist, expected_kind, expected_message
):
    log = core.run_core(
        core_executables["single"], tmp_path, expected_status=1, **SMALL_RUN | namelist
    )
    failure = load_model({"adapter": "held-suarez"}).diagnose(tmp_path, 1, log)
    assert failure.kind == expected_kind
    assert expected_message in failure.cause


def test_write_failure_exits_with_status_74(core_executables, tmp_path):
    (tmp_path / "h1.000000002.nc.part").mkdir()
    namelist = SMALL_RUN | {"stop_step": 2, "snapshot_steps": 2}
    assert "cannot write" in core.run_core(
        core_executables["single"], tmp_path, expected_status=74, **namelist
    )


def test_debug_build_passes_bounds_and_floating_point_checks(tmp_path):
    flags = ["-std=f2018", "-O0", "-fcheck=all,no-array-temps", "-finit-real=snan"]
    toolchain = replace(
        create_toolchain(Site.load("local")), flags=[*flags, "-ffpe-trap=invalid,zero,overflow"]
    )
    executable = build.ensure_executable(tmp_path, "single", toolchain)
    namelist = SMALL_RUN | {"truncation": 10, "levels": 17, "mean_steps": 12, "snapshot_steps": 6}
    parallel = {"groups": 3, "team": 2, "shared_memory_ranks": 3}
    for overrides in (parallel | {"levels": 16}, parallel, {}):
        core.run_core(
            executable,
            tmp_path,
            **namelist | overrides,
            stop_step=7,
            final_restart=True,
            state_steps=7,
        )
        core.run_core(
            executable,
            tmp_path,
            **namelist | overrides,
            stop_step=12,
            restart_file="restart.nc",
        )
    coarser = namelist | {"truncation": 5, "state_file": "state.000000007.nc"}
    assert "reached step 2" in core.run_core(executable, tmp_path, **coarser, stop_step=2)
