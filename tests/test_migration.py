"""Migrating a format 1 campaign changes none of its content, even if it is killed."""

from itertools import count
from pathlib import Path

import numpy as np
import pytest

import sigmatune
from sigmatune._support.atomic_io import write_json
from sigmatune.campaign.checkpoints import read_checkpoint
from sigmatune.campaign.directory import FORMAT, Campaign
from sigmatune.campaign.migration import migrate_campaign
from sigmatune.campaign.run_store import read_imported_runs, read_runs
from sigmatune.campaign.summary import read_summary
from sigmatune.campaign.target import Target
from support.stored_campaigns import NAMES, copy_campaign


class SimulatedKill(BaseException):
    pass


def read_content(path):
    """Return all that the campaign at `path` stores, as plain values."""
    campaign = Campaign.open(path)
    summary, layouts = read_summary(campaign), Target.read(campaign.target_file).observations
    tables = [read(campaign, summary, layouts) for read in (read_runs, read_imported_runs)]
    arrays = [{**table.columns, **table.outputs} for table in tables]
    arrays.append(read_checkpoint(campaign, summary).values)
    lists = [{key: np.asarray(values).tolist() for key, values in part.items()} for part in arrays]
    return repr([sigmatune.status(path), *(sorted(part.items()) for part in lists)])


def snapshot_files(directory):
    return {path: path.lstat().st_mtime_ns for path in [directory, *directory.rglob("*")]}


@pytest.mark.parametrize("name", NAMES)
def test_migration_preserves_every_run_and_the_checkpoint(name, tmp_path):
    path = copy_campaign(name, tmp_path)
    expected = read_content(path)
    migrate_campaign(campaign := Campaign.open(path))
    assert campaign.read_identity()["format"] == read_summary(campaign).format == FORMAT
    assert not (path / "rounds").exists()
    assert read_content(path) == expected
    configurations = read_runs(campaign, read_summary(campaign)).columns["configuration"].tolist()
    assert {key: configurations.count(key) for key in ("long", "short")} == sigmatune.status(path)[
        "runs"
    ]


@pytest.mark.parametrize("name", ["toy-interrupted", "auto-reused"])
def test_migration_killed_at_any_write_loses_nothing(name, tmp_path, monkeypatch):
    rename = Path.replace
    for kill_index in count():
        (directory := tmp_path / str(kill_index)).mkdir()
        path, events = copy_campaign(name, directory), count()
        expected = read_content(path)

        def rename_or_kill(source, destination, events=events, kill_index=kill_index):
            if next(events) == kill_index:
                raise SimulatedKill
            rename(source, destination)
            if next(events) == kill_index:
                raise SimulatedKill

        with monkeypatch.context() as patch:
            patch.setattr(Path, "replace", rename_or_kill)
            try:
                migrate_campaign(Campaign.open(path))
                break
            except SimulatedKill:
                pass
        assert read_content(path) == expected
        migrate_campaign(Campaign.open(path))
        assert read_content(path) == expected
        assert not (path / "rounds").exists()
    assert kill_index >= 12


def test_reading_a_format_1_campaign_writes_nothing_to_it(tmp_path):
    path = copy_campaign("auto-reused", tmp_path)
    before = snapshot_files(path)
    assert sigmatune.open_campaign(path).long_runs > 0
    assert sigmatune.report(path, tmp_path / "report").exists()
    overrides = {"budget.rounds": 1}
    sigmatune.run(path / "experiment.toml", tmp_path / "new", reuse=path, overrides=overrides)
    assert snapshot_files(path) == before


def test_open_refuses_a_later_format(tmp_path):
    campaign = Campaign.open(copy_campaign("uki", tmp_path))
    write_json(campaign.identity_file, campaign.read_identity() | {"format": FORMAT + 1})
    with pytest.raises(sigmatune.InputError, match="Upgrade sigmatune"):
        sigmatune.status(campaign.path)
