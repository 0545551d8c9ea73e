"""The `sigmatune` command. Each command's docstring is its help text."""

import atexit
import gc
import io
import json
import math
import sys
import tomllib
from collections.abc import Callable, Mapping
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal
lazy from importlib.metadata import entry_points

import typer
lazy import numpy as np

from sigmatune import api
from sigmatune._support.errors import InputError, Interrupted, SigmatuneError
from sigmatune._support.resources import get_resource_path
from sigmatune.reporting.terminal import log_to_terminal, print_refit, print_status, print_table
lazy from sigmatune._support.toml_io import apply_override, parse_assignment
lazy from sigmatune.campaign.directory import Campaign
lazy from sigmatune.execution.sites import Site
lazy from sigmatune.observations.profiles import compute_profile
lazy from sigmatune.problem.schema import SCHEMA_BUILDERS

app = typer.Typer(
    help="Calibrate expensive chaotic models with few long runs.",
    epilog="Start with: sigmatune init lorenz63 first && sigmatune run first --out first/campaign",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
_BUILT_IN_COMMANDS: set[str] = set()
_MAX_INDENTED_MEMBERS = 100
_GC_THRESHOLD = 700_000
"""Collecting garbage while the libraries load would add a fifth to their import time."""


def _register_command(example: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Return a decorator that adds a command, whose help ends with the arguments `example`."""

    def register_function(function: Callable[..., None]) -> Callable[..., None]:
        name = function.__name__.removesuffix("_")  # which sets it apart from a keyword
        _BUILT_IN_COMMANDS.add(name)
        return app.command(name, epilog=f"Example: sigmatune {name} {example}")(function)

    return register_function


def _complete_site() -> list[str]:
    """Return the bundled sites and the TOML files here, for shell completion."""
    paths = get_resource_path("site_configs").glob("*.toml")
    return [*sorted(path.stem for path in paths), *map(str, Path().glob("*.toml"))]


_SITE_OPTION = typer.Option(
    metavar="NAME|FILE", help="The machine; see `sigmatune sites`.", autocompletion=_complete_site
)
ExperimentArgument = Annotated[Path, typer.Argument(help="An experiment file, or its directory.")]
CampaignArgument = Annotated[Path, typer.Argument(help="A campaign's directory.")]
OutOption = Annotated[Path, typer.Option(help="The output directory.")]
SiteOption = Annotated[str, _SITE_OPTION]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override, as in budget.long_runs=50."),
]
FromOption = Annotated[
    list[Path] | None, typer.Option("--from", help="Reuse this campaign's runs. Repeatable.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@_register_command("held-suarez-demo demo")
def init(
    example: Annotated[
        str | None, typer.Argument(autocompletion=lambda: [*api.list_examples()])
    ] = None,
    directory: Annotated[
        Path | None, typer.Argument(help="By default, the example's name.")
    ] = None,
) -> None:
    """Write a commented experiment file, or list the examples."""
    if example:
        print(api.init(example, directory or example))
    else:
        print_table(("example", "description"), list(api.list_examples().items()))


@_register_command("demo --site slurm")
def check(
    experiment: ExperimentArgument, site: SiteOption = "local", assignments: SetOption = None
) -> None:
    """Test an experiment on a site, and forecast its cost."""
    cost = api.check(experiment, site=site, overrides=_parse_overrides(assignments))
    print("If the budget of long runs is exhausted, and excluding time in the queue:")
    rows = [
        ("one long run", f"{cost.long_run_seconds:.2g} s on {cost.ranks} cores"),
        ("core-hours", f"{cost.core_hours:.2g}, and {cost.truth_core_hours:.2g} for the truth"),
        ("wall time", f"{cost.wall_hours:.2g} hours"),
        ("disk", f"{cost.disk_bytes / 1e9:.2g} GB"),
    ]
    print_table(("forecast", "about"), rows)


@_register_command("demo --out demo/campaign --set budget.long_runs=20")
def run(
    experiment: ExperimentArgument,
    out: OutOption,
    site: SiteOption = "local",
    assignments: SetOption = None,
    reuse: FromOption = None,
) -> None:
    """Calibrate. The same command again resumes."""
    api.run_calibration(experiment, out, site, _parse_overrides(assignments), reuse)
    status(out)


@_register_command("demo --out demo/campaign --site slurm")
def submit(
    experiment: ExperimentArgument,
    out: OutOption,
    site: SiteOption = "local",
    assignments: SetOption = None,
    reuse: FromOption = None,
) -> None:
    """Calibrate with the driver in batch jobs, and return at once."""
    overrides = _parse_overrides(assignments)
    if job_ids := api.submit(experiment, out, site=site, overrides=overrides, reuse=reuse):
        print(f"Queued as jobs {', '.join(job_ids)}.")
    else:
        print(f"It is {api.status(out)['state']}.")
    print(f"Follow it with: sigmatune status {out}")


@_register_command("demo/campaign --set budget.long_runs=200")
def resume(
    campaign: CampaignArgument,
    site: Annotated[str | None, _SITE_OPTION] = None,
    assignments: SetOption = None,
) -> None:
    """Continue a campaign, by default on the site that it last ran on."""
    stored = Campaign.open(campaign)
    run(stored.experiment_file, campaign, site or str(stored.site_file), assignments)


@_register_command("demo runs.csv --out demo/imported")
def import_(
    experiment: ExperimentArgument,
    table: Annotated[Path, typer.Argument(help="One row for each run: parameters and files.")],
    out: OutOption,
    site: SiteOption = "local",
    assignments: SetOption = None,
) -> None:
    """Make a campaign from an ensemble that was run elsewhere."""
    api.import_table(experiment, table, out, site, _parse_overrides(assignments))
    status(out)
    print(f"Continue it with: sigmatune resume {out}")


@_register_command("demo/campaign")
def status(campaign: CampaignArgument, as_json: JsonOption = False) -> None:
    """Show a campaign's state, estimate and members."""
    current = api.status(campaign)
    if as_json:
        indent = None if len(current["members"]) > _MAX_INDENTED_MEMBERS else 2
        print(json.dumps(current, indent=indent))
        return
    experiment = tomllib.loads(Campaign(campaign).experiment_file.read_text(encoding="utf-8"))
    print_status(current, experiment.get("truth", {}).get("parameters", {}))


@_register_command("demo/campaign --set observe.1.weight=2")
def refit(
    campaign: CampaignArgument,
    assignments: SetOption = None,
    trade_off: Annotated[
        tuple[str, str] | None,
        typer.Option(
            metavar="NAME NAME", help="Vary two observations' weights against each other."
        ),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Estimate for other weights, noise, targets or bounds, from stored runs alone."""
    result = api.refit(campaign, overrides=_parse_overrides(assignments), trade_off=trade_off)
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_refit(result)


@_register_command("demo/campaign")
def cancel(campaign: CampaignArgument) -> None:
    """Stop a campaign's driver and jobs. It can be resumed."""
    api.cancel(campaign)
    print(f"The campaign is {api.status(campaign)['state']}, and none of its jobs is left.")


@_register_command("demo/campaign")
def report(
    campaign: CampaignArgument,
    out: Annotated[Path | None, typer.Option(help="By default, CAMPAIGN/report.")] = None,
) -> None:
    """Write a self-contained HTML page, and its figures as PDF."""
    print(api.report(campaign, out))


@_register_command('demo --length "10 days" --out demo/trial')
def simulate(
    experiment: ExperimentArgument,
    out: OutOption,
    length: Annotated[str | None, typer.Option(help='As in "10 days".')] = None,
    site: SiteOption = "local",
    assignments: SetOption = None,
    as_json: JsonOption = False,
) -> None:
    """Run the model once, at the truth's parameters."""
    overrides = _parse_overrides(assignments)
    observed = api.simulate(experiment, out, length=length, site=site, overrides=overrides)
    if as_json:
        fields = {name: _to_json(field.coords, field.values) for name, field in observed.items()}
        print(json.dumps(next(iter(fields.values())) if len(fields) == 1 else fields))
        return
    rows = [
        (name, field.size, f"{field.min():.6g}", f"{field.max():.6g}")
        for name, field in observed.items()
    ]
    print_table(("observed", "values", "minimum", "maximum"), rows)
    print(f"The run is in {out}.")


@_register_command("run/*.h0.*.nc --variable T")
def observe(
    files: Annotated[list[Path], typer.Argument(help="History files.")],
    variable: Annotated[str, typer.Option(help='A name, or an expression: "FSNT - FLNT".')],
    vertical: Annotated[str, typer.Option(metavar="plain|mass", help="Level weights.")] = "plain",
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A key of an observation."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Print the zonal, vertical and time mean of history files, from south to north."""
    settings: dict[str, Any] = {"vertical": vertical}
    for key, value in _parse_overrides(assignments).items():
        settings = apply_override(settings, key, value)
    series = compute_profile(files, settings.pop("variable", variable), **settings)
    if as_json:
        print(json.dumps(_to_json(series.coords, series.values[0]) | {"units": series.units}))
        return
    rows = [
        (*(f"{point:.2f}" for point in points), None if math.isnan(value) else f"{value:.6g}")
        for points, value in zip(product(*series.coords.values()), series.values.flat, strict=True)
    ]
    print_table((*series.coords, f"{variable} ({series.units or 'no unit'})"), rows)


@_register_command("derecho")
def sites(name: Annotated[str | None, typer.Argument(metavar="[NAME|FILE]")] = None) -> None:
    """List the sites, or show one with all its settings."""
    if name:
        print(Site.load(name).to_toml(), end="")
    else:
        rows = [(key, site.scheduler, site.description) for key, site in api.sites().items()]
        print_table(("site", "scheduler", "description"), rows)


@_register_command("experiment > experiment.schema.json")
def schema(kind: Annotated[Literal["experiment", "site"], typer.Argument()]) -> None:
    """Print the JSON Schema of a kind of file, for an editor."""
    print(json.dumps(SCHEMA_BUILDERS[kind](), indent=1))


def _to_json(coords: Mapping[Any, Any], values: Any) -> dict[str, Any]:
    """Return `coords` and `values` as lists, in which a missing value is null. `lat_2` is `lat`."""
    axes = {name.partition("_")[0]: np.asarray(points).tolist() for name, points in coords.items()}
    return axes | {"values": np.where(np.isnan(values), np.array(None), values).tolist()}


def _parse_overrides(assignments: list[str] | None) -> dict[str, Any]:
    return dict(parse_assignment(assignment) for assignment in assignments or [])


def main() -> None:
    """Run the command line, and report an expected error as one paragraph and an exit status."""
    gc.set_threshold(_GC_THRESHOLD)
    atexit.register(gc.freeze)  # skips the collection at exit
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a batch job's locale may be ASCII
    if _BUILT_IN_COMMANDS.isdisjoint(sys.argv[1:2]):  # finding entry points is slow
        for entry_point in entry_points(group="sigmatune.commands"):
            app.add_typer(entry_point.load(), name=entry_point.name)
    log_to_terminal()
    try:
        app(prog_name="sigmatune")
    except SigmatuneError as error:
        is_resumable = isinstance(error, Interrupted)
        advice = " Nothing is lost: the same command resumes." if is_resumable else ""
        print(f"Error: {error}{advice}", file=sys.stderr)
        sys.exit(error.exit_status)
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        print(f"Error: {prefix}{error.strerror or error}.", file=sys.stderr)
        bad_path = PermissionError | NotADirectoryError | FileExistsError | FileNotFoundError
        sys.exit(InputError.exit_status if isinstance(error, bad_path) else 1)
