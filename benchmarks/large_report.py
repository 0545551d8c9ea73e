"""Time a report, and measure its size, for 200,000 outputs of 8 parameters in 40 runs.

python benchmarks/large_report.py [DIRECTORY]
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from sigmatune.observations.vectors import flatten_observations
from support.synthetic_campaigns import build_series, write_campaign

PARAMETER_COUNT, RUN_COUNT = 8, 40
LEVELS = [100, 150, 200, 250, 300, 400, 500, 700, 850, 925]


def build_layouts():
    """Return, by name, a target of 200,000 values in some observations, and a method."""

    def build_map(row_count, **levels):
        latitudes = np.linspace(-90, 90, 2 * row_count + 1)[1::2]
        longitudes = np.linspace(0, 360, 2 * row_count, endpoint=False)
        shape = (*map(len, levels.values()), row_count, 2 * row_count)
        values = np.broadcast_to(250 + 50 * np.cos(np.radians(latitudes))[:, None], shape)
        return build_series(values, **levels, lat=latitudes, lon=longitudes)

    maps = {f"field {number}": build_map(71) for number in range(20)}
    return {
        "one map": ({"TS": build_map(317)}, "uki"),
        "ten levels": ({"T": build_map(100, lev=LEVELS)}, "uki"),
        "twenty maps": (maps, "uki"),
        "twenty maps of a design": (maps, "design"),
    }


def write_linear_campaign(path, layout, method):
    """Write a campaign whose outputs are `layout` plus a bias, linear responses and noise."""
    random, target = np.random.default_rng(0), flatten_observations(layout, layout)[0]
    points = random.uniform(-1, 1, (RUN_COUNT, PARAMETER_COUNT))
    points[0] = 0
    patterns = random.normal(size=(PARAMETER_COUNT + 1, len(target)))
    outputs = target + patterns[0] + (points - points[-1]) @ patterns[1:]
    return write_campaign(
        path, layout, points, random.normal(outputs, 0.1), points[-1], method={"name": method}
    )


def main(directory):
    for name, (layout, method) in build_layouts().items():
        campaign = write_linear_campaign(directory / name.replace(" ", "-"), layout, method)
        start_time, cpu_seconds = time.perf_counter(), -sum(psutil.Process().cpu_times()[2:4])
        psutil.Popen([sys.executable, "-m", "sigmatune", "report", campaign]).wait()
        cpu_seconds += sum(psutil.Process().cpu_times()[2:4])
        sizes = {file.name: file.stat().st_size / 1e6 for file in (campaign / "report").iterdir()}
        print(
            f"{name}: {time.perf_counter() - start_time:.1f} s, {cpu_seconds:.1f} CPU-s, "
            f"page {sizes['index.html']:.1f} MB, with PDF files {sum(sizes.values()):.1f} MB"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary_directory:
        main(Path(sys.argv[1] if sys.argv[1:] else temporary_directory))
