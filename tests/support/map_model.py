"""A `command` model that takes milliseconds: a map that is polynomial in three parameters."""

from itertools import product

import numpy as np
import tomli_w

from sigmatune._support.names import LONG
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import read_imported_runs, read_runs
from sigmatune.campaign.summary import read_summary
from sigmatune.campaign.target import Target

LATITUDES, LONGITUDES = np.arange(-75, 90, 30), np.arange(45, 360, 90)
DEFAULTS = {"a": 1.0, "b": 2.0, "c": 0.5}
TRUTH = {"a": 1.6, "b": 1.3, "c": 0.5}
PARAMETERS = {name: {"start": start, "lower": 0, "upper": 3} for name, start in DEFAULTS.items()}
SCRIPT = """
$2 == "=" { value[$1] = $3 }
END {
    print "lat,lon,y (K)" > "out.csv"
    for (lat = -75; lat < 90; lat += 30) for (lon = 45; lon < 360; lon += 90) {
        y = value["a"] * lat / 30 + value["b"] * lon / 90 + value["c"] ^ 2 * (lat / 45) ^ 2
        printf "%d,%d,%.15g\\n", lat, lon, y + warming * value["b"] * value["c"] > "out.csv"
    }
}
"""


def compute_map(a, b, c, warming=0):
    """Return what `SCRIPT` writes, with shape (lat, lon)."""
    lat, lon = np.meshgrid(LATITUDES, LONGITUDES, indexing="ij")
    return a * lat / 30 + b * lon / 90 + c**2 * (lat / 45) ** 2 + warming * b * c


def write_map(path, values):
    """Write `values` (lat, lon) as the table `path`."""
    cells = zip(product(LATITUDES, LONGITUDES), values.flat, strict=True)
    path.write_text("lat,lon,y (K)\n" + "".join(f"{i},{j},{y}\n" for (i, j), y in cells))


def write_experiment(directory, name="experiment", **tables):
    """Write the model, a target at `TRUTH` and NAME.toml, in which `tables` replace defaults."""
    if not (directory / "model.awk").exists():
        (directory / "model.awk").write_text(SCRIPT)
        lines = "".join(f" {key} = {value}\n" for key, value in DEFAULTS.items())
        (directory / "input.nml").write_text(f"&physics\n{lines}/\n")
        write_map(directory / "target.csv", compute_map(**TRUTH))
    defaults = {
        "model": {
            "adapter": "command",
            "run": "awk -v warming=0 -f model.awk input.nml",
            "files": ["model.awk"],
            "namelist": "input.nml",
            "output": "out.csv",
            "step": "1 day",
        },
        "parameters": PARAMETERS,
        "observe": [build_observation()],
        "long": {"length": "365 days"},
    }
    path = directory / f"{name}.toml"
    path.write_text(tomli_w.dumps(defaults | tables))
    return path


def build_observation(**keys):
    """Return an `[[observe]]` table for the map, with further `keys`."""
    return {"variable": "y", "target": {"file": "target.csv"}, "noise": 0.05} | keys


def read_stored_runs(path, is_imported=False):
    """Return the parameters (run, parameter) and outputs (run, output) of the campaign `path`."""
    campaign, read_table = Campaign.open(path), read_imported_runs if is_imported else read_runs
    layouts = Target.read(campaign.target_file).observations
    table = read_table(campaign, read_summary(campaign), layouts)
    return table.columns["parameters"], table.outputs[LONG]
