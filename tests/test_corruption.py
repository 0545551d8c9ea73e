"""Corrupt and missing files are reported by path, and never read as data."""

import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sigmatune as api
from sigmatune import InputError
from sigmatune._support.resources import get_resource_path
from sigmatune.execution.sites import Site
from sigmatune.problem.loading import load_experiment
from support.stored_campaigns import copy_campaign

COMMON_FILES = ["campaign.json", "experiment.toml", "state.json", "target.json"]


@pytest.fixture(scope="module")
def campaigns(tmp_path_factory):
    """One campaign in each format, by format number."""
    by_format = {n: copy_campaign("uki-alternating", tmp_path_factory.mktemp("f")) for n in (1, 2)}
    api.resume(by_format[2])
    return by_format


@st.composite
def corrupt_bytes(draw, content):
    """Truncate `content`, or delete, repeat or replace some of it."""
    index = draw(st.integers(0, len(content) - 1))
    head, tail = content[:index], content[index + 1 :]
    return draw(
        st.sampled_from([head, head + tail, content + content[index:]])
        | st.sampled_from(b'07-"\n\0\xff[.e').map(lambda byte: head + bytes([byte]) + tail)
    )


@pytest.mark.parametrize(
    ("format_number", "name"),
    [
        (1, "rounds/000001.nc"),
        *((2, name) for name in [*COMMON_FILES, "runs/000001.nc", "checkpoints/000001.nc"]),
    ],
)
@settings(max_examples=15)
@given(data=st.data())
def test_resume_reports_path_for_corrupt_campaign_file(campaigns, format_number, name, data):
    with TemporaryDirectory() as directory:
        campaign = shutil.copytree(campaigns[format_number], Path(directory, "campaign"))
        original = (campaign / name).read_bytes()
        (campaign / name).write_bytes(data.draw(corrupt_bytes(original).filter(original.__ne__)))
        with pytest.raises(InputError, match=f"{name} is corrupt"):
            api.resume(campaign, overrides={"budget.rounds": 3})


@pytest.mark.parametrize(
    ("format_number", "name"),
    [(1, "experiment.toml"), (1, "rounds/000001.nc"), (2, "runs/000001.nc")],
)
def test_report_names_a_missing_file(campaigns, tmp_path, format_number, name):
    campaign = shutil.copytree(campaigns[format_number], tmp_path / "campaign")
    (campaign / name).unlink()
    with pytest.raises(InputError, match=f"{name} is (corrupt or )?missing"):
        api.report(campaign)


@pytest.mark.parametrize(
    ("load_file", "path"),
    [
        (load_experiment, get_resource_path("examples") / "own-model/experiment.toml"),
        (load_experiment, get_resource_path("examples") / "turing/experiment.toml"),
        (Site.load, get_resource_path("site_configs") / "perlmutter.toml"),
    ],
)
@given(data=st.data())
def test_load_reports_path_for_corrupted_toml(load_file, path, data):
    with TemporaryDirectory() as directory:
        copy = Path(directory, "typed.toml")
        copy.write_bytes(data.draw(corrupt_bytes(path.read_bytes())))
        try:
            loaded = load_file(copy)
        except InputError as error:
            assert str(copy) in str(error)  # noqa: PT017
        else:
            copy.write_text(loaded.to_toml())
            assert load_file(copy).to_table() == loaded.to_table()
