"""The commands, as Python functions.

`experiment` is an experiment file or its directory. `site` is the name of a bundled site, or a site
file. `overrides` maps dotted keys to values, as in {"budget.long_runs": 50}. Progress is logged to
the logger `sigmatune`.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

lazy import xarray as xr

from sigmatune._support.errors import InputError, resolve_name
from sigmatune._support.resources import get_resource_path
lazy from sigmatune._support.toml_io import ensure_list
lazy from sigmatune.campaign.cancellation import cancel_campaign
lazy from sigmatune.campaign.directory import Campaign
lazy from sigmatune.campaign.status import get_status
lazy from sigmatune.campaign.summary import read_summary
lazy from sigmatune.config.experiment import Experiment
lazy from sigmatune.driver.campaign_import import CampaignImporter
lazy from sigmatune.driver.cancellation import CancellationToken, cancel_on_signals
lazy from sigmatune.driver.cost_forecast import CostForecast
lazy from sigmatune.driver.emulation import read_emulator
lazy from sigmatune.driver.ensemble_table import EnsembleTable
lazy from sigmatune.driver.heartbeat import acquire_lease
lazy from sigmatune.driver.lifecycle import (
    create_or_open_campaign,
    require_same_experiment,
    run_campaign,
)
lazy from sigmatune.driver.preflight import run_preflight_checks
lazy from sigmatune.driver.refit import refit_campaign
lazy from sigmatune.driver.resubmission import submit_driver
lazy from sigmatune.driver.runner import prepare_site
lazy from sigmatune.driver.simulation import run_simulation
lazy from sigmatune.driver.table_import import TableImporter
lazy from sigmatune.execution.sites import Site, list_bundled_sites
lazy from sigmatune.observations.profiles import compute_profile
lazy from sigmatune.observations.vectors import to_dataset
lazy from sigmatune.problem.calibrator import Calibrator
lazy from sigmatune.problem.emulation import CampaignEmulator
lazy from sigmatune.problem.loading import load_experiment
lazy from sigmatune.reporting.dataset import read_campaign_dataset, read_chains_dataset
lazy from sigmatune.reporting.page import write_report

logger = logging.getLogger(__name__)
type PathLike = str | Path
type Overrides = Mapping[str, Any] | None
type Campaigns = PathLike | Sequence[PathLike] | None
_DETACH_TIMEOUT_SECONDS = 30


def list_examples() -> dict[str, str]:
    """Return the first line of each bundled example's file, by the example's name."""
    paths = get_resource_path("examples").glob("*/experiment.toml")
    first_lines = {path.parent.name: path.read_text().partition("\n")[0] for path in paths}
    return {name: line.removeprefix("# ") for name, line in sorted(first_lines.items())}


def init(example: str, folder: PathLike) -> Path:
    """Copy the bundled `example` to the directory `folder`, and return its experiment file."""
    source = get_resource_path("examples") / resolve_name(example, list_examples(), "example")
    copies = {path: Path(folder, path.name) for path in source.iterdir() if path.is_file()}
    if existing := [copy for copy in copies.values() if copy.exists()]:
        raise InputError(f"{existing[0]} exists already. Name another directory.")
    Path(folder).mkdir(parents=True, exist_ok=True)
    for path, copy in copies.items():
        copy.write_bytes(path.read_bytes())
    return Path(folder, "experiment.toml")


def sites() -> dict[str, Site]:
    """Return the bundled sites, by name."""
    return {name: Site.load(name) for name in list_bundled_sites()}


def check(
    experiment: PathLike, *, site: PathLike = "local", overrides: Overrides = None
) -> CostForecast:
    """Test `experiment` on `site` with a few brief runs, and return its predicted cost."""
    config = load_experiment(Path(experiment), overrides)
    with cancel_on_signals() as token:
        prepared_site = prepare_site(Site.load(site), config, token)
        logger.info("ok: the experiment and the site are valid, and the model is built")
        return run_preflight_checks(config, prepared_site, Path(), token)


def run(
    experiment: PathLike,
    out: PathLike,
    *,
    site: PathLike = "local",
    overrides: Overrides = None,
    reuse: Campaigns = None,
) -> xr.Dataset:
    """Calibrate `experiment` in the campaign directory `out`, or resume it if `out` holds it.

    `reuse` names campaigns whose runs to start from. Returns what `open_campaign` does.
    """
    run_calibration(experiment, out, site, overrides, reuse)
    return open_campaign(out)


def run_calibration(
    experiment: PathLike,
    out: PathLike,
    site: PathLike,
    overrides: Overrides,
    reuse: Campaigns,
) -> None:
    """Do as `run` does without building a dataset, which the command line would not use."""
    with _open_session(experiment, out, site, overrides, reuse) as session:
        run_campaign(*session)


def resume(
    campaign: PathLike, *, site: PathLike | None = None, overrides: Overrides = None
) -> xr.Dataset:
    """Continue `campaign` on `site`, which is by default the one that it last ran on."""
    stored = Campaign.open(Path(campaign))
    return run(stored.experiment_file, campaign, site=site or stored.site_file, overrides=overrides)


def submit(
    experiment: PathLike,
    out: PathLike,
    *,
    site: PathLike = "local",
    overrides: Overrides = None,
    reuse: Campaigns = None,
) -> list[str]:
    """Do as `run` does with the driver in batch jobs, and return their ids at once."""
    with _open_session(experiment, out, site, overrides, reuse) as session:
        campaign = session[0]
        if read_summary(campaign).final_state:
            return []
        job_ids = submit_driver(*session)
    if not job_ids:
        _wait_for_detached_driver(campaign)
    return job_ids


def import_runs(
    experiment: PathLike,
    table: PathLike,
    out: PathLike,
    *,
    site: PathLike = "local",
    overrides: Overrides = None,
) -> xr.Dataset:
    """Create the campaign `out` from the runs of `experiment` that the file `table` lists.

    It runs nothing, and can be resumed or given to `reuse`. Returns what `open_campaign` does.
    """
    import_table(experiment, table, out, site, overrides)
    return open_campaign(out)


def import_table(
    experiment: PathLike, table: PathLike, out: PathLike, site: PathLike, overrides: Overrides
) -> None:
    """Do as `import_runs` does without building a dataset."""
    campaign, config = Campaign(Path(out)), load_experiment(Path(experiment), overrides)
    if campaign.exists():
        raise InputError(
            f"--out: {out} is a campaign already. Import into a new directory, and give both "
            "to --from."
        )
    stated_site = Site.load(site)
    ensemble = EnsembleTable.read(Path(table), config, stated_site.paths)
    with _lease_campaign(campaign, config, stated_site) as (prepared_site, token):
        importer = TableImporter(campaign, config, prepared_site.paths, token)
        create_or_open_campaign(
            campaign, config, prepared_site, partial(importer.import_table, ensemble)
        )


def status(campaign: PathLike) -> dict[str, Any]:
    """Return what `sigmatune status --json` prints for `campaign`."""
    return get_status(Campaign.open(Path(campaign)))


def cancel(campaign: PathLike) -> None:
    """Stop the driver and every job of `campaign`, which can then be resumed."""
    cancel_campaign(Campaign.open(Path(campaign)))


def open_campaign(campaign: PathLike) -> xr.Dataset:
    """Return the result so far of `campaign`, and every point that it ran."""
    return read_campaign_dataset(Campaign.open(Path(campaign)))


def open_chains(campaign: PathLike) -> xr.Dataset:
    """Return the posterior draws of `campaign`, without their warm-up, as ArviZ expects them."""
    return read_chains_dataset(Campaign.open(Path(campaign)))


def open_emulator(source: PathLike | Calibrator) -> CampaignEmulator:
    """Return the emulator of the long runs of `source`: a campaign, or a `Calibrator`."""
    if isinstance(source, Calibrator):
        return CampaignEmulator.from_calibrator(source)
    return read_emulator(Campaign.open(Path(source)))


def refit(
    campaign: PathLike, *, overrides: Overrides = None, trade_off: tuple[str, str] | None = None
) -> dict[str, Any]:
    """Return the `estimate` and `sd` of `campaign` under `overrides`, from its stored runs alone.

    `trade_off` names two observations, whose weights are then varied against each other.
    """
    return refit_campaign(Campaign.open(Path(campaign)), overrides or {}, trade_off)


def report(campaign: PathLike, out: PathLike | None = None) -> Path:
    """Write an HTML page and PDF figures to `out`, or `campaign`/report, and return the page."""
    return write_report(Campaign.open(Path(campaign)), Path(out or Path(campaign, "report")))


def simulate(
    experiment: PathLike,
    out: PathLike,
    *,
    length: str | float | None = None,
    site: PathLike = "local",
    overrides: Overrides = None,
) -> xr.Dataset:
    """Run the model once in `out`, at the true or else the start values, for `length`.

    Returns its time mean or, if `length` is within `long.discard`, its final state.
    """
    config = load_experiment(Path(experiment), overrides)
    with cancel_on_signals() as token:
        prepared_site = prepare_site(Site.load(site), config, token)
        return to_dataset(run_simulation(config, prepared_site, length, Path(out), token))


def observe(
    files: Sequence[PathLike], variable: str, *, vertical: str = "plain", **settings: Any
) -> xr.DataArray:
    """Return the zonal, vertical and time mean of `variable` in the history `files`.

    `vertical` and `settings` are keys of `[[observe]]`.
    """
    series = compute_profile([*map(Path, files)], variable, vertical=vertical, **settings)
    return to_dataset({variable: series})[variable]


@contextmanager
def _open_session(
    experiment: PathLike,
    out: PathLike,
    site: PathLike,
    overrides: Overrides,
    reuse: Campaigns,
) -> Iterator[tuple[Campaign, Experiment, Site, CancellationToken]]:
    """Validate all input, then create or reopen the campaign `out` and hold its lease."""
    campaign, config = Campaign(Path(out)), load_experiment(Path(experiment), overrides)
    require_same_experiment(campaign, config)
    sources = [Path(path) for path in ensure_list(reuse) if path]
    with _lease_campaign(campaign, config, Site.load(site)) as (prepared_site, token):
        import_sources = None
        if sources:
            importer = CampaignImporter(campaign, config, prepared_site.paths)
            import_sources = partial(importer.import_campaigns, sources)
        create_or_open_campaign(campaign, config, prepared_site, import_sources)
        yield campaign, config, prepared_site, token


@contextmanager
def _lease_campaign(
    campaign: Campaign, experiment: Experiment, site: Site
) -> Iterator[tuple[Site, CancellationToken]]:
    """Prepare `site` for `experiment`, and hold the lease of the directory of `campaign`."""
    with cancel_on_signals() as token:
        prepared_site = prepare_site(site, experiment, token)
        campaign.create_directory()
        with acquire_lease(campaign, prepared_site, token):
            yield prepared_site, token


def _wait_for_detached_driver(campaign: Campaign) -> None:
    """Wait until a detached driver holds the lease of `campaign`, or has ended it."""
    deadline = time.monotonic() + _DETACH_TIMEOUT_SECONDS
    while time.monotonic() < deadline:
        if campaign.lease.find_owner() or read_summary(campaign).final_state:
            return
        time.sleep(0.1)
