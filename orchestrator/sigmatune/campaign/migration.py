"""Rewriting a campaign of an earlier format in the current one.

New files are written beside the old, `state.json` switches from one set to the other in a single
rename, and only then are the old files deleted. So a migration can be killed at any write, and the
campaign is readable throughout.
"""

import logging
import shutil
from dataclasses import replace

import tomli_w

from sigmatune._support.atomic_io import write_json, write_with_checksum
from sigmatune._support.names import LONG
from sigmatune._support.toml_io import read_toml
from sigmatune.campaign.checkpoints import read_checkpoint, write_checkpoint
from sigmatune.campaign.directory import FORMAT, Campaign
from sigmatune.campaign.run_store import IMPORTED_RUNS, read_imported_runs, read_runs, write_runs
from sigmatune.campaign.summary import Summary, read_summary, write_summary
from sigmatune.campaign.target import Target
lazy from sigmatune.campaign import format1

logger = logging.getLogger(__name__)


def migrate_campaign(campaign: Campaign) -> None:
    """Bring `campaign` to the current format, if it is not. The caller holds the lease."""
    summary = read_summary(campaign)
    if summary.format < FORMAT:
        logger.info("migrating the campaign to format %d", FORMAT)
        _copy_runs_and_checkpoint(campaign, summary)
        table = format1.upgrade_experiment(
            campaign.experiment_file, read_toml(campaign.experiment_file)
        )
        write_with_checksum(campaign.experiment_file, tomli_w.dumps(table).encode())
        # From here on, earlier releases refuse the campaign.
        write_json(campaign.identity_file, campaign.read_identity() | {"format": FORMAT})
        if campaign.target_file.exists():
            Target.read(campaign.target_file).write(campaign.target_file)
        write_summary(campaign, replace(summary, format=FORMAT))
    shutil.rmtree(campaign.path / format1.ROUNDS_DIRECTORY, ignore_errors=True)
    (campaign.path / format1.IMPORTED_RUNS_FILE).unlink(missing_ok=True)


def _copy_runs_and_checkpoint(campaign: Campaign, summary: Summary) -> None:
    """Write the run files and the checkpoint that `summary` lists in the current format."""
    if summary.imported_result:
        layouts = {LONG: format1.read_imported_layout(campaign)}
        write_runs(campaign, IMPORTED_RUNS, read_imported_runs(campaign, summary, layouts), layouts)
    if checkpoint := read_checkpoint(campaign, summary):
        layouts = dict(Target.read(campaign.target_file).observations)
        for number in summary.run_files:
            write_runs(campaign, number, read_runs(campaign, summary, layouts, [number]), layouts)
        write_checkpoint(campaign, summary.run_files[-1], checkpoint)
