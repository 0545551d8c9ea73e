"""The emulator of a stored campaign."""

from sigmatune._support.errors import InputError
from sigmatune._support.names import LONG
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.summary import read_summary
from sigmatune.campaign.target import Target
from sigmatune.driver.run_import import read_known_runs
from sigmatune.problem.emulation import CampaignEmulator
from sigmatune.problem.loading import load_experiment


def read_emulator(campaign: Campaign) -> CampaignEmulator:
    """Return the emulator of the full-length long runs of `campaign`, imported ones included."""
    experiment, known_runs = load_experiment(campaign.experiment_file), None
    if campaign.target_file.exists():
        target = Target.read(campaign.target_file)
        known_runs = read_known_runs(campaign, read_summary(campaign), experiment, target)
    if not known_runs:
        raise InputError(f"{campaign.path} has no runs to emulate yet.")
    layout = target.observations[LONG]
    return CampaignEmulator(experiment.space, layout, known_runs.points, known_runs.outputs)
