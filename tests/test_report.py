"""The HTML report, in a real browser."""

import json
import os
import re
import shutil
import subprocess
from html import unescape

import f90nml
import numpy as np
import pytest

import sigmatune as api
from sigmatune import CampaignError
from sigmatune._support.resources import get_resource_path
from sigmatune.reporting.formatting import format_number, format_units
from support import commands
from support.requirements import require_installed
from support.synthetic_campaigns import build_series, write_campaign

MARKUP = "<img src=x onerror=alert(1)><script>document.title='run'</script>$x^$"
INSPECTION = """<script>onload = () => document.body.textContent = JSON.stringify({
    title: document.title,
    text: document.body.textContent,
    headings: [...document.querySelectorAll("h2")].map(heading => heading.textContent),
    images: [...document.images].map(image => image.naturalWidth),
    scripts: document.scripts.length,
    fetched: performance.getEntriesByType("resource").length,
    overflow: document.documentElement.scrollWidth - innerWidth,
})</script>"""


def inspect_page(page):
    """Without the page's policy, so that its escaping alone is tested."""
    require_installed(chromium := shutil.which("chromium"), "Chromium")
    copy = page.parent.parent / "alone.html"
    copy.write_text(re.sub("<meta http-equiv.*", INSPECTION, page.read_text()))
    options = ["--headless", "--disable-gpu", "--no-first-run", "--disable-background-networking"]
    options += ["--disable-component-update", "--disable-sync", "--disable-quic"]
    options += ["--host-resolver-rules=MAP * ~NOTFOUND", f"--user-data-dir={copy.parent}/profile"]
    options += ["--no-sandbox"] * (os.geteuid() == 0)
    argv = [chromium, *options, "--dump-dom", copy.as_uri()]
    dom = subprocess.run(argv, capture_output=True, text=True, timeout=120).stdout
    inspection = json.loads(unescape(re.search("<body>(.*)</body>", dom, re.S)[1]))
    assert (inspection["scripts"], inspection["fetched"]) == (1, 0)
    assert inspection["overflow"] <= 0
    assert inspection["title"].endswith("sigmatune")
    assert all(inspection["images"])
    assert len(inspection["images"]) == len(list(page.parent.glob("*.pdf")))
    return inspection


def test_report_of_a_finished_campaign_shows_the_result_first(tiny_experiment, tmp_path):
    api.run(
        tiny_experiment,
        tmp_path / "out",
        overrides={"observe": {"variable": "T", "name": MARKUP, "mean": ["lon", "lev"]}},
    )
    page = tmp_path / commands.run_sigmatune("report", "out", cwd=tmp_path).strip()
    inspection = inspect_page(page)
    charts = ["Profiles", "Sensitivities", "Posterior", "Parameters", "Members"]
    tables = ["Default against tuned", "Estimate"]
    assert inspection["headings"] == [*tables, *charts, "Core-hours", "To repeat it"]
    assert inspection["text"].index("it has converged") < inspection["text"].index("RMSE, tuned")
    assert "There is no long run at the start" in inspection["text"]
    assert "numpy" in inspection["text"]
    pasted = re.search('"paste">(.*?)<', page.read_text(), re.S)[1]
    expected = {"held_suarez_efolda": 40, "held_suarez_delta_t_y": 60}
    assert dict(f90nml.reads(f"&a\n{pasted}\n/")["a"]) == pytest.approx(expected, rel=1e-4)
    assert "delta_T_y" in api.open_campaign(tmp_path / "out")._repr_html_().partition("</pre>")[0]


def test_report_draws_each_shape_of_observation(tmp_path):
    latitudes, levels = [-45, 0, 45], [300, 500, 850]
    layout = {
        MARKUP: build_series(np.ones((3, 4)), lat=latitudes, lon=[0, 10, 340, 350]),
        "section": build_series([[1, 1, 1], [2, 2, 2], [np.nan, 3, 3]], lev=levels, lat=latitudes),
        "profile": build_series([1, np.nan, 3], lev=levels),
        "scalar": build_series(1, units=""),
    }
    points = np.array([[0], [0.5], [1]])
    outputs = points * np.arange(sum(series.size for series in layout.values()))
    page = api.report(write_campaign(tmp_path / "out", layout, points, outputs, points[-1]))
    charts = [MARKUP, "section", "Profiles", "Single values", "Sensitivities"]
    assert inspect_page(page)["headings"][2:-1] == charts


@pytest.mark.parametrize(
    ("value", "digit_count", "flags", "expected"),
    [
        (4596.6, 3, "#", "4600"),
        (1.8, 3, "#", "1.80"),
        (120, 3, "#", "120"),
        (-0.0, 2, "+z", "+0"),
        (1234, 2, "+z", "+1200"),
        (2e7, 1, "#", "2e+07"),
        (7.6e-5, 2, "", "7.6e-05"),
    ],
)
def test_format_number_has_an_exponent_only_for_extreme_values(value, digit_count, flags, expected):
    assert format_number(value, digit_count, flags) == expected


def test_format_units_raises_only_exponents():
    units = ["W/m^2", "kg m-2 s-1", "m**2", "1", "1e-3", "kg CO2 m-2", "g/kg", "10^-6 K"]
    expected = ["W/m²", "kg m⁻² s⁻¹", "m²", "", "1e-3", "kg CO2 m⁻²", "g/kg", "10^-6 K"]
    assert [*map(format_units, units)] == expected


def test_report_assigns_a_whole_number_to_an_integer_parameter(tmp_path):
    parameters = {"p0": {"start": 1, "lower": 0, "upper": 9, "type": "integer"}}
    layout = {"x": build_series(1)}
    out = write_campaign(tmp_path / "out", layout, [[5]], [[1.0]], [5], parameters=parameters)
    assert ">p0 = 5</pre>" in api.report(out).read_text()


def test_report_of_a_failed_campaign_escapes_the_log(tmp_path):
    file = commands.write_toy_experiment(tmp_path)
    (tmp_path / "markup").write_text(MARKUP)
    hook = f"case $member in 0002/*) cat {tmp_path}/markup; exit 1;; esac"
    (tmp_path / "control/hook").write_text(hook)
    with pytest.raises(CampaignError):
        api.run(file, tmp_path / "<b>out")
    inspection = inspect_page(api.report(tmp_path / "<b>out"))
    assert "The campaign has failed" in inspection["text"]
    assert MARKUP in inspection["text"]
    assert "<b>out" in inspection["text"]
    assert {"Members", "Failures"} <= {*inspection["headings"]}


def test_report_of_a_sampler_shows_its_chains(tmp_path):
    changes = {"long.length": 220, "likelihood.samples": 200, "likelihood.epochs": 16}
    changes |= {"budget.steps": 3000}
    api.run(get_resource_path("examples") / "lorenz63-cil", tmp_path / "out", overrides=changes)
    inspection = inspect_page(api.report(tmp_path / "out"))
    assert inspection["headings"][1:4] == ["Model against target", "Posterior", "Parameters"]
    assert "R-hat" in inspection["text"]


def test_report_of_a_running_campaign_shows_its_state(tmp_path):
    file = commands.write_toy_experiment(tmp_path, long_ticks=10_000)
    driver = commands.start_sigmatune("run", file, "--out", tmp_path / "out")
    try:
        commands.wait_until(lambda: commands.list_members(file, "started"))
        assert "The campaign is running" in inspect_page(api.report(tmp_path / "out"))["text"]
    finally:
        driver.terminate()
        driver.communicate()
