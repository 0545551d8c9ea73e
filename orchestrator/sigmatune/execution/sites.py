"""The site file: the resources of one machine and how jobs request them."""

import ipaddress
import os
import re
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, ByteSize, Field, field_validator, model_validator

from sigmatune._support.durations import WallTime
from sigmatune._support.errors import InputError, format_suggestion, resolve_name
from sigmatune._support.output_directories import create_relocator
from sigmatune._support.resources import get_resource_path
from sigmatune._support.toml_io import ConfigModel, add_error_context, merge_tables, read_toml

PLACEHOLDERS = ("ranks", "nodes", "ranks_per_node", "hosts", "offset", "cpus", "threads")
MAX_EXTENDS_DEPTH = 10
MIN_MEMORY_PER_CORE_BYTES = 10**6
"""A smaller value is a number whose unit was omitted."""
_JOB_KEYS = frozenset({"account", "queue", "qos", "queues", "options", "chunk_resources", "build"})
"""Keys that have an effect only with a scheduler."""


def _require_pattern(pattern: str, description: str) -> AfterValidator:
    """Return a validator that accepts text matching `pattern`, which `description` explains."""

    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(
                f"{text!r} goes into job scripts, so it may contain only {description}"
            )
        return text

    return AfterValidator(validate_text)


Name = Annotated[str, _require_pattern(r"\w[\w.@+/,:-]*", "letters, digits and _.@+/,:-")]
Option = Annotated[
    str,
    _require_pattern(r"-[\w .@+/,:=&|*%\[\]-]+", "an option that starts with - and has no quotes"),
]
Resource = Annotated[str, _require_pattern(r"\w+=[\w.+-]+", "a resource of the form name=value")]
Variable = Annotated[str, _require_pattern(r"[A-Za-z_]\w*", "letters, digits and _")]


class QueueSettings(ConfigModel):
    """Overrides of the site's keys for some jobs. An omitted key keeps the site's value."""

    queue: Name | None = None
    qos: Name | None = None
    walltime: WallTime | None = None
    exclusive: bool | None = None


class Queue(QueueSettings):
    """The settings for jobs of at most `up_to_cores` cores."""

    up_to_cores: int = Field(ge=1)


class Site(ConfigModel):
    """A machine: its scheduler, limits, billing rules and software."""

    key_suggestions = frozendict(partition="queue", project="account", memory="memory_per_core")

    description: str = ""
    scheduler: Literal["none", "slurm", "pbs"] = "none"

    account: Name | None = None
    needs_account: bool = False
    queue: Name | None = None
    """The partition or queue, if not the scheduler's default."""
    qos: Name | None = None
    queues: list[Queue] = []
    """A job uses the smallest entry that it fits, or else `queue`."""
    options: list[Option] = []
    """Additional directives for every job, such as "--constraint=cpu"."""
    chunk_resources: list[Resource] = []
    """Additional resources in the PBS select statement, such as "cpu_type=milan"."""
    memory_per_core: ByteSize | None = None
    """The memory requested for each core, such as "2 GB". By default, the scheduler's default."""

    exclusive: bool = False
    """Whether a job requests, and is billed for, whole nodes."""
    minimum_charge: WallTime | None = None
    """The wall time billed for a job that is shorter."""
    charge_factor: float = Field(1, gt=0)
    """The core-hours billed for each core-hour used."""

    cores_per_node: int | None = Field(None, ge=1)
    """Physical cores. By default, the number that the machine or Slurm reports."""
    max_nodes: int | None = Field(None, ge=1)
    """The maximum that a campaign uses at once. By default 8, or the partition's size if less."""
    max_jobs: int = Field(50, ge=1, le=1000)
    """The maximum number of member jobs in the queue at once."""
    walltime: WallTime | None = None
    """The maximum that a job requests. By default the Slurm partition's limit, or 12 hours."""

    driver: Literal["job", "allocation", "login"] | None = None
    """Where `submit` runs the driver: in a one-core job, in an allocation shared with the members,
    or on the login node. By default "job", unless that is billed as a node or members are brief."""
    submit_from_jobs: bool = True
    """Whether a job may submit jobs. If not, `submit` queues `chain` allocations at once."""
    chain: int = Field(10, ge=1, le=1000)
    worth_queueing: WallTime = 300
    """Under `submit`, long members that take less time than this share one allocation."""
    wait_for_queued_members: bool = False
    """Whether a round of `auto` waits for members that stay queued after the others are done."""
    build: QueueSettings | None = None
    """If set, models are built and modules are loaded only in jobs; builds use these settings."""

    modules: list[Name] = []
    setup: str = ""
    """Shell commands to run before the modules are loaded."""
    environment: dict[Variable, str] = {}
    compiler: str = "mpifort"
    flags: list[str] = []
    """Fortran flags, which replace those that optimize for each node's own processor."""
    launcher: list[str] = Field(["mpiexec", "-n", "{ranks}"], min_length=1)
    single_node_options: list[str] = []
    """Additional launcher options for a member that fits on one node."""
    cache: str | None = None
    """The directory for builds. It must be mounted on the compute nodes."""
    paths: dict[Variable, str] = {}
    """Directories that an experiment refers to by name, as in {obs}/ceres.nc."""

    address: str | None = None
    """The login node's IP address or interface, for pilots. By default, that of its host name."""
    poll: WallTime = 10
    """The interval between queries of the scheduler."""
    listing_delay: WallTime | None = None
    """The maximum age of a cached job listing. By default, six times `poll`."""
    outage_timeout: WallTime = 3 * 86400
    """The time for which rejected submissions are retried before the driver stops."""
    retries: int = Field(1, ge=0, le=100)
    """Additional attempts after a model failure. Machine faults do not count."""
    hang_timeout: WallTime | None = None
    """A member that writes nothing for this long is killed. By default, the adapter's timeout."""

    @field_validator("launcher", "single_node_options")
    @classmethod
    def _validate_placeholders(cls, words: list[str]) -> list[str]:
        """Reject any placeholder in `words` that is not one of `PLACEHOLDERS`."""
        for word in words:
            for _, name, format_spec, _ in Formatter().parse(word):
                if name is not None and (name not in PLACEHOLDERS or format_spec):
                    raise ValueError(
                        f"unknown placeholder in {word}. {format_suggestion(name, PLACEHOLDERS)}"
                    )
        return words

    @field_validator("launcher")
    @classmethod
    def _validate_program(cls, words: list[str]) -> list[str]:
        """Reject `words` whose first item holds both the program and its options."""
        if " -" in words[0]:
            raise ValueError(f"expected one item for each word, as in {words[0].split()}")
        return words

    @field_validator("address")
    @classmethod
    def _validate_address(cls, address: str | None) -> str | None:
        """Require `address` to be an interface name or one IPv4 address."""
        is_literal = address and not re.fullmatch(r"[a-z][\w.-]*", address)
        if is_literal and ipaddress.IPv4Address(address).is_unspecified:
            raise ValueError(f"expected one address, but {address} means all interfaces")
        return address

    @field_validator("memory_per_core")
    @classmethod
    def _validate_memory(cls, size: ByteSize | None) -> ByteSize | None:
        """Reject a `size` that was given without its unit."""
        if size is not None and size < MIN_MEMORY_PER_CORE_BYTES:
            raise ValueError(f'expected a size with its unit, such as "2 GB", not {size} bytes')
        return size

    @model_validator(mode="after")
    def _validate_driver(self) -> Self:
        """Reject a driver job that could not submit its members."""
        if self.driver == "job" and not self.submit_from_jobs:
            raise ValueError('driver = "job" requires submit_from_jobs = true')
        return self

    @model_validator(mode="after")
    def _require_scheduler(self) -> Self:
        """Reject job settings without `scheduler`: members would run on the login node."""
        job_keys = sorted(_JOB_KEYS & self.model_fields_set)
        if job_keys and "scheduler" not in self.model_fields_set:
            raise ValueError(
                f'{job_keys[0]} requires a scheduler. Add extends = "slurm" or "pbs", or '
                'scheduler = "none" to run members on this host'
            )
        return self

    @classmethod
    def load(cls, name: str | Path) -> Self:
        """Load the bundled site or the site file `name`, with the files that it extends."""
        path = _find_site_file(str(name), Path())
        table = _read_with_ancestors(path, MAX_EXTENDS_DEPTH)
        with add_error_context(path):
            return cls.parse(table)

    def apply_queue_settings(self, core_count: int) -> Self:
        """Return the site with the settings of the queue for jobs of `core_count` cores."""
        matching_queues = [queue for queue in self.queues if core_count <= queue.up_to_cores]
        if not matching_queues:
            return self
        return self.override(min(matching_queues, key=lambda queue: queue.up_to_cores))

    def override(self, settings: QueueSettings) -> Self:
        """Return the site with the values that `settings` defines."""
        values = {key: getattr(settings, key) for key in QueueSettings.model_fields}
        return self.model_copy(
            update={key: value for key, value in values.items() if value is not None}
        )

    def get_walltime_limit(self, core_count: int) -> float:
        """Return the maximum seconds of a job of `core_count` cores on this completed site."""
        walltime = self.apply_queue_settings(core_count).walltime
        assert walltime
        return walltime

    def compute_billed_seconds(self, seconds: float, is_whole_job: bool) -> float:
        """Return the time billed for `seconds` of use; a whole job has a minimum charge."""
        minimum_seconds = (self.minimum_charge or 0) if is_whole_job else 0
        return self.charge_factor * max(seconds, minimum_seconds)

    @property
    def cache_directory(self) -> Path:
        if self.cache:
            return Path(os.path.expandvars(self.cache)).expanduser().absolute()
        return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "sigmatune")


def list_bundled_sites() -> dict[str, Path]:
    """Return the file of each bundled site, by name."""
    return {path.stem: path for path in sorted(get_resource_path("site_configs").glob("*.toml"))}


def _find_site_file(name: str, base_directory: Path) -> Path:
    """Return the file of the bundled site `name`, or the path `name` from `base_directory`."""
    sites, path = list_bundled_sites(), base_directory / Path(name).expanduser()
    if name not in sites and (path.is_file() or path.suffix or "/" in name):
        return path
    return sites[resolve_name(name, sites, "site")]


def _read_with_ancestors(path: Path, remaining_depth: int) -> dict[str, Any]:
    """Read `path` and merge it over at most `remaining_depth` files that it extends."""
    table = _resolve_relative_paths(read_toml(path), path.absolute().parent)
    parent = next((table.pop(key) for key in list(table) if key.lower() == "extends"), None)
    if parent is None:
        return table
    if remaining_depth == 0:
        raise InputError(f"{path}: extends is circular, or over {MAX_EXTENDS_DEPTH} files deep.")
    with add_error_context(f"{path}: extends"):
        parent_path = _find_site_file(str(parent), path.parent)
    return merge_tables(_read_with_ancestors(parent_path, remaining_depth - 1), table)


def _resolve_relative_paths(table: dict[str, Any], directory: Path) -> dict[str, Any]:
    """Return the unvalidated site `table` with its relative paths starting from `directory`."""
    relocate_path = create_relocator(directory)  # a campaign's copy of the site moves with it

    def resolve_path(value: Any) -> Any:
        if not (isinstance(value, str) and value) or value.startswith(("~", "$")):
            return value
        return relocate_path(value) if value.startswith("/") else str(directory / value)

    resolved = dict(table)
    for key, value in table.items():
        match key.lower(), value:
            case "cache", _:
                resolved[key] = resolve_path(value)
            case "paths", dict():
                resolved[key] = {name: resolve_path(path) for name, path in value.items()}
            case "compiler", str() if "/" in value:
                resolved[key] = resolve_path(value)
            case "launcher", [str(program), *arguments] if "/" in program:
                resolved[key] = [resolve_path(program), *arguments]
    return resolved
