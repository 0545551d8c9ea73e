"""The user's files that define an experiment's model and target."""

from dataclasses import replace
from pathlib import Path

from sigmatune._support.errors import InputError
from sigmatune._support.output_directories import create_relocator
from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.members import Member
from sigmatune.campaign.model_files import ModelFiles
from sigmatune.campaign.summary import read_summary
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.execution.sites import Site
from sigmatune.observations.target_specs import NoiseField, find_all_files


def list_model_files(experiment: Experiment, site: Site) -> list[Path]:
    """Return the files that determine the observations of a run of the installed `experiment`."""
    variants = (experiment, *experiment.variants.values())
    models = {*(variant.adapter, variant.truth_adapter) for variant in variants}
    paths = [*model.inputs(site.paths) for model in models]
    for spec in (spec.resolve_paths(site.paths) for spec in experiment.observe):
        paths += map(Path, spec.static_files or [])
        if spec.function:
            paths.append(Path(spec.function.rpartition(":")[0]))
    return paths


def list_target_files(experiment: Experiment, site: Site) -> list[Path]:
    """Return the files of `experiment`'s target, or none if they are not all on `site`."""
    patterns = []
    for spec in experiment.observe:
        fields = [item for item in (spec.noise, spec.model_error) if isinstance(item, NoiseField)]
        patterns += [*(source.file or []) for source in (spec.target, *fields) if source]
    for forecast in experiment.short.forecasts if experiment.short else []:
        patterns += [forecast.start, forecast.target]
    try:
        return find_all_files(patterns, site.paths)
    except InputError:  # a campaign holds its target, and may be resumed on another machine
        return []


def relocate_start_states(campaign: Campaign) -> None:
    """Make the start states of `campaign` follow it, if it has moved with the user's files."""
    if not campaign.target_file.exists():
        return
    target, relocate_path = Target.read(campaign.target_file), create_relocator(campaign.path)
    states = [
        Path(relocate_path(str(state))) if isinstance(state, Path) else state
        for state in target.start_states
    ]
    if states != list(target.start_states):
        replace(target, start_states=states).write(campaign.target_file)


def check_user_files(campaign: Campaign, experiment: Experiment, site: Site) -> bool:
    """Return whether `campaign` must start over, because its model or target has changed.

    Raises `InputError` instead if that would discard more than a first round that failed.
    """
    files, model_paths = ModelFiles(campaign.path), list_model_files(experiment, site)
    changed_target = files.find_changed_target(list_target_files(experiment, site))
    if not (changed_target or files.find_changed_file(model_paths)):
        return False
    summary = read_summary(campaign)
    members = (Member(path) for path in campaign.members_directory.glob("*/[0-9]*"))
    has_results = any(member.read_status().finished_attempt for member in members)
    is_unused = not (summary.round_count or summary.imported_result)
    if is_unused and (summary.final_state == "failed" or not has_results):
        return True
    files.require_unchanged(model_paths)
    raise InputError(
        f"The target {changed_target} has changed since the campaign began. Restore it and "
        f"resume, or name a new --out and add --from {campaign.path} to fit the stored runs to it."
    )
