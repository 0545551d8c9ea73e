"""The manual's commands and examples, the schemas, and the wheel."""

import json
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import jsonschema
import numpy as np
import pytest
import typer

from sigmatune import cli
from sigmatune._support.resources import get_resource_path
from sigmatune.config.changes import find_changes
from sigmatune.problem.loading import build_experiment, load_experiment
from sigmatune.problem.schema import SCHEMA_BUILDERS
from sigmatune_models.cesm.commands import app as cesm
from support import cime, commands

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(get_resource_path("examples").glob("*/experiment.toml"))


def find_code_blocks(page, languages):
    return re.findall(rf"^```({languages})\n(.*?)^```", page.read_text(), re.S | re.M)


@pytest.mark.parametrize(
    "page", [p for p in PAGES[1:] if find_code_blocks(p, "sh|python")], ids=lambda p: p.stem
)
def test_manual_page_code_blocks_run_in_order(page, tmp_path, request, core_executables):
    """A block whose first line names a file is saved as that. Those marked `console` need what a
    test cannot have, or take minutes."""
    cluster = request.getfixturevalue("slurm") if page.stem == "clusters" else None
    if page.stem == "cesm":
        cime.make_case(tmp_path / "cases", "2.1", core_executables["double"]).rename(
            tmp_path / "cases/FHS94"
        )
    environment = commands.build_environment(cluster) | {"HOME": str(tmp_path)}
    environment["PATH"] = f"{Path(sys.executable).parent}:{environment['PATH']}"
    for language, text in find_code_blocks(page, "sh|python|toml|text|fortran"):
        if named := re.match(r"[#!] (\S+\.\w+)\n", text):
            (tmp_path / named[1]).write_text(text)
        elif language in ("sh", "python"):
            argv = ["bash", "-ec", text] if language == "sh" else [sys.executable, "-c", text]
            process = subprocess.run(
                argv, cwd=tmp_path, env=environment, capture_output=True, text=True
            )
            assert process.returncode == 0, text + process.stdout + process.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_manual_commands_parse_and_links_resolve(page):
    text = "".join(block for _, block in find_code_blocks(page, "sh|console"))
    for line in re.findall(r"^(?:\$ )?sigmatune ([a-z].*?)(?: +[#>].*)?$", text, re.M):
        name, *words = shlex.split(line)
        if name == "cesm":
            typer.main.get_command(cesm).make_context(name, words[1:])
        else:
            typer.main.get_command(cli.app).commands[name].make_context(name, words)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", title).replace(" ", "-") for title in titles]


@pytest.mark.parametrize(
    ("kind", "files"), [("experiment", EXAMPLES), ("site", sorted(ROOT.glob("site_configs/*")))]
)
def test_published_schema_is_current_and_accepts_bundled_files(kind, files):
    schema = json.loads((ROOT / f"docs/{kind}.schema.json").read_text())
    current = SCHEMA_BUILDERS[kind]()
    assert schema["properties"].keys() == current["properties"].keys()
    assert all(part == current["$defs"][name] for name, part in schema["$defs"].items())
    for file in files:
        jsonschema.validate(table := tomllib.loads(file.read_text()), schema)
    table["model" if kind == "experiment" else "queues"] = {"adapter": "lorenz63", "stepp": 1}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(table, schema)


@pytest.mark.parametrize("file", EXAMPLES, ids=lambda file: file.parent.name)
def test_example_round_trips_through_toml(file):
    experiment = load_experiment(file)
    assert not find_changes(experiment, build_experiment(tomllib.loads(experiment.to_toml())))


def test_paper_lorenz_case_converges_in_three_iterations():
    paper = runpy.run_path(str(ROOT / "examples/paper/reproduce.py"))
    with paper["open_twin_experiment"]("lorenz63", {"short.states": 1}) as evaluator:
        space = paper["UnboundedSpace"](np.full(3, 5.0), 2**0.5, np.abs)
        path = paper["run_schedule"](evaluator, space, "alternating", 0.01, 5)
    assert paper["count_iterations"](path, [10, 28, 8 / 3], 0.05) <= 3


def test_shell_completion_offers_sites_and_examples():
    def get_completions(line):
        words = {"COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}
        environment = os.environ | words | {"_SIGMATUNE_COMPLETE": "complete_bash"}
        return subprocess.check_output(commands.COMMAND, env=environment, text=True).split()

    assert get_completions("sigmatune run x --site de") == ["derecho"]
    assert get_completions("sigmatune init chua") == ["chua7", "chua7-noisy"]


def test_wheel_contains_resources_and_only_sigmatune_packages(tmp_path):
    argv = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(argv, cwd=ROOT, check=True, capture_output=True)
    names = zipfile.ZipFile(next(tmp_path.glob("*-py3-none-any.whl"))).namelist()
    assert all(name.startswith("sigmatune") for name in names)
    resources = ["fortran/src/kinds.F90", "site_configs/slurm.toml", "examples/own-model/input.nml"]
    assert {"sigmatune/reporting/page.html", *(f"sigmatune/bundled/{n}" for n in resources)} <= {
        *names
    }
