"""Validate the core: the baroclinic wave, the climate, both precisions and extreme parameters.

    python benchmarks/climate.py DIRECTORY CHECK... [--isca CLIMATOLOGY.nc] [--periods N]

The checks are `wave`, `climate`, `precisions` and `extremes`. Runs that are already in DIRECTORY
are not repeated. The figure goes to docs/images/climate.png.
"""

import argparse
from itertools import product
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import sigmatune
from sigmatune._support.resources import get_resource_path
from support import core

CAM_RUN_COUNT = 2
CAM_STATISTICS = {
    "stronger jet": 34.65,
    "weaker jet": 33.5,
    "equator": 253.45,
    "poles": 232.5,
    "globe": 246.225,
}
"""Means of two 200-day runs of CESM 2.1.5's FHS94."""
PERTURBED_PARAMETERS = {"efolda": 20.0, "efolds": 8.0, "delta_T_y": 70.0, "delta_theta_z": 15.0}
PERIOD_STEPS = 200 * 72
ISCA_NAMES = {
    "U": "u",
    "T": "T",
    "V": "v",
    "eddy T2": "T_eddy_var",
    "eddy vT": "vT_eddy",
    "eddy uv": "uv_eddy",
}


def check_baroclinic_wave(directory):
    """Run the wave in `directory`, and print its minimum pressures and their errors in hPa."""
    minima = core.simulate_baroclinic_wave(core.build_executables()["double"], directory)
    errors = minima - core.DINOSAUR_WAVE_MINIMA
    print("wave, days 5 to 9:", minima.round(2), "minus Dinosaur's:", errors.round(2))


def compute_zonal_means(directory, precision, period_count, **namelist):
    """Return the zonal means of `period_count` periods, after one period of spin-up.

    The core runs in `precision` with `namelist`, unless `directory` already has the output.
    """
    if len(list(directory.glob("h0.*.nc"))) < period_count:
        defaults = {"fincl": ["T", "U"], "mean_start": PERIOD_STEPS, "mean_steps": PERIOD_STEPS}
        defaults["stop_step"] = PERIOD_STEPS * (period_count + 1)
        core.run_core(core.build_executables()[precision], directory, **defaults | namelist)
    history = core.read_history(directory, "h0")
    return history[[name for name in history if history[name].ndim == 4] + ["gw"]].mean("lon")


def normalize_rms(difference, samples, variance_factor):
    """Return the rms of `difference` in standard deviations of the sampling noise.

    The noise variance is `variance_factor` times that of `samples` along `time`.
    """
    noise_variance = variance_factor * samples.var("time", ddof=1).mean()
    return float(np.sqrt((difference**2).mean() / noise_variance))


def compute_summary_statistics(climate):
    """Return the statistics of `CAM_STATISTICS` for each period of the zonal means `climate`."""
    temperature = climate["T"].mean("lev")
    hemispheres = [climate.U.where(sign * climate.lat > 0) for sign in (1, -1)]
    jets = xr.concat([wind.max(["lev", "lat"]) for wind in hemispheres], "hemisphere")
    return {
        "stronger jet": jets.max("hemisphere"),
        "weaker jet": jets.min("hemisphere"),
        "equator": temperature.isel(lat=[31, 32]).mean("lat"),
        "poles": temperature.isel(lat=[0, -1]).mean("lat"),
        "globe": temperature.weighted(climate.gw).mean("lat"),
    }


def compare_with_cam(climate):
    """Print the summary statistics of the zonal means `climate` beside CAM's."""
    variance_factor = 1 / climate.sizes["time"] + 1 / CAM_RUN_COUNT
    for name, values in compute_summary_statistics(climate).items():
        expected = CAM_STATISTICS[name]
        z_score = (values.mean() - expected) / (values.std(ddof=1) * np.sqrt(variance_factor))
        print(f"{name}: {values.mean():.2f}, CAM {expected}, {z_score:+.1f} sd")


def compare_with_isca(climate, isca_file):
    """Print and plot the difference of the zonal means `climate` from those in `isca_file`."""
    climate["eddy T2"] = climate.TT - climate["T"] ** 2
    climate["eddy vT"] = climate.VT - climate.V * climate["T"]
    climate["eddy uv"] = climate.VU - climate.V * climate.U
    isca = xr.load_dataset(isca_file)
    variance_factor = 1 + 1 / climate.sizes["time"]
    for name, isca_name in ISCA_NAMES.items():
        mean = climate[name].mean("time")
        difference = mean - isca[isca_name].values
        ratios = [
            normalize_rms(difference[levels], climate[name][:, levels], variance_factor)
            for levels in (slice(0, 3), slice(3, 27), slice(27, 30))
        ]
        print(
            f"{name} minus Isca's: {np.sqrt((difference**2).mean()):.2f} rms;",
            "in sd, top three levels {:.1f}, middle {:.1f}, lowest three {:.1f}".format(*ratios),
            f"(maxima {mean.max():.1f} and {isca[isca_name].max():.1f})",
        )
    plot_zonal_means(climate, isca)


def plot_zonal_means(climate, isca):
    """Plot the zonal means `climate` above those of `isca` in docs/images/climate.png."""
    figure, axes = plt.subplots(
        2, 3, figsize=(11, 5.5), sharex=True, sharey=True, layout="constrained"
    )
    panels = {
        "U": ("zonal wind (m/s)", np.arange(-36, 37, 4), "RdBu_r"),
        "T": ("temperature (K)", np.arange(180, 316, 10), "viridis"),
        "eddy T2": ("eddy T² (K²)", np.arange(0, 51, 5), "magma_r"),
    }
    for column, (name, (title, levels, colormap)) in zip(axes.T, panels.items(), strict=True):
        fields = {"sigmatune": climate[name].mean("time"), "Isca": isca[ISCA_NAMES[name]]}
        for axis, (model, field) in zip(column, fields.items(), strict=True):
            contours = axis.contourf(
                climate.lat, climate.lev / 1000, field, levels, cmap=colormap, extend="both"
            )
            axis.set(title=f"{model}: {title}", ylim=(1, 0), xlabel="latitude", ylabel="sigma")
            axis.label_outer()
        figure.colorbar(contours, ax=column)
    figure.savefig(Path(__file__).parents[1] / "docs/images/climate.png", dpi=80)


def compare_precisions(runs):
    """Print how the two precisions differ in climate and in response to each parameter.

    `runs` maps a precision, or (precision, parameter), to zonal means. The periods of the
    single-precision control run give the sampling noise.
    """
    control = runs["single"]
    variance_factor = 1 / control.sizes["time"] + 1 / runs["double"].sizes["time"]
    for name in ("T", "U"):
        difference = runs["double"][name].mean("time") - control[name].mean("time")
        ratio = normalize_rms(difference, control[name], variance_factor)
        print(f"climate of {name}, double minus single: {ratio:.1f} sd")
    samples = control["T"].mean("lev")
    for name in PERTURBED_PARAMETERS:
        single, double = (
            (runs[key, name]["T"].mean("time") - runs[key]["T"].mean("time")).mean("lev")
            for key in ("single", "double")
        )
        print(
            f"response to {name}: {normalize_rms(single, samples, 1):.1f} sd; double minus single "
            f"{normalize_rms(double - single, samples, 2 + variance_factor):.1f} sd"
        )


def simulate_extreme(directory, efolda, delta_t_y):
    """Simulate with `efolda` (days) and `delta_t_y` (K) under `directory`, and print the result."""
    truth = {"efolda": efolda, "efolds": min(4, efolda), "delta_T_y": delta_t_y}
    overrides = {f"truth.parameters.{name}": value for name, value in truth.items()}
    overrides |= {"model.ranks": 1, "observe": [{"variable": "U", "mean": ["lon"]}]}
    campaign = directory / f"extreme-{efolda}-{delta_t_y}"
    experiment = get_resource_path("examples") / "held-suarez"
    wind = sigmatune.simulate(experiment, campaign, overrides=overrides).U
    records = [file.read_text() for file in sorted(campaign.glob("members/*/*/*/result.json"))]
    print(f"{truth}: jet {wind.max():.0f} m/s,", *records, flush=True)


def compute_control(directory, period_count):
    """Return the zonal means of `period_count` periods in single precision, under `directory`."""
    fields = ["T", "U", "V", "TT", "VT", "VU"]
    return compute_zonal_means(directory / "single", "single", period_count, fincl=fields)


def compute_responses(directory):
    """Return the zonal means of the double-precision control and of each perturbed run."""
    runs = {"double": compute_zonal_means(directory / "double", "double", 2)}
    for (name, value), precision in product(PERTURBED_PARAMETERS.items(), ("single", "double")):
        runs[precision, name] = compute_zonal_means(
            directory / f"{precision}-{name}", precision, 1, **{f"held_suarez_{name}": value}
        )
    return runs


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("checks", nargs="+", choices=["wave", "climate", "precisions", "extremes"])
    parser.add_argument("--isca", type=Path, help="Isca's Held-Suarez climatology")
    parser.add_argument("--periods", type=int, default=4, help="200-day means in the control run")
    arguments = parser.parse_args()
    directory, checks = arguments.directory.resolve(), arguments.checks
    if "wave" in checks:
        check_baroclinic_wave(directory / "wave")
    if "climate" in checks:
        control = compute_control(directory, arguments.periods)
        compare_with_cam(control)
        if arguments.isca:
            compare_with_isca(control, arguments.isca)
    if "precisions" in checks:
        control = compute_control(directory, arguments.periods)
        compare_precisions({"single": control} | compute_responses(directory))
    if "extremes" in checks:
        for efolda, delta_t_y in product((1, 100), (100, 5)):
            simulate_extreme(directory, efolda, delta_t_y)


if __name__ == "__main__":
    main()
