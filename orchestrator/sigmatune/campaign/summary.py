"""`state.json`: the campaign's totals and result. Writing it commits the rounds that it lists."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypedDict

from sigmatune._support.atomic_io import read_json, write_json
from sigmatune._support.names import LONG, SHORT
from sigmatune._support.records import Key, deserialize_record, serialize_record
from sigmatune.campaign.directory import FORMAT, Campaign
lazy from sigmatune.campaign.format1 import upgrade_summary


class DeferredRun(TypedDict):
    """A long run that was still queued when its round ended. The keys are stored as they are."""

    member: str
    """As ENSEMBLE/INDEX."""
    point: list[float]
    length_fraction: float
    window_count: int
    start_member: str | None
    """The member from whose end state it starts, if any."""


def _create_counters() -> dict[str, int]:
    return {LONG: 0, SHORT: 0}


@dataclass
class Summary:
    """Counts are by configuration, and exclude a twin experiment's truth runs."""

    format: Annotated[int, Key("format")] = FORMAT
    """The format of the run and checkpoint files that it lists."""
    round_count: Annotated[int, Key("round")] = 0
    run_files: Annotated[list[int], Key("run_files")] = field(default_factory=list)
    """The first round in each file of the run store. The last also numbers the checkpoint."""
    imported_result: Annotated[dict[str, Any] | None, Key("imported")] = None
    """The `estimate`, `sd` and `correlation` of the campaign that was given to `--from`."""
    imported_run_count: Annotated[int, Key("imported_runs")] = 0
    final_state: Annotated[Literal["finished", "failed"] | None, Key("ended")] = None
    stop_reason: Annotated[str | None, Key("stop_reason")] = None
    message: Annotated[str | None, Key("message")] = None
    estimate: Annotated[dict[str, float], Key("estimate")] = field(default_factory=dict)
    sd: Annotated[dict[str, float] | None, Key("sd")] = None
    correlation: Annotated[list[list[float]] | None, Key("correlation")] = None
    """The posterior's correlation matrix."""
    sampling: Annotated[dict[str, Any] | None, Key("sampling")] = None
    """A sampler's step count and convergence statistics."""
    misfit: Annotated[float | None, Key("misfit")] = None
    """The misfit of the latest long run at the estimate."""
    diagnostics: Annotated[list[dict[str, Any]], Key("diagnostics")] = field(default_factory=list)
    run_counts: Annotated[dict[str, int], Key("runs")] = field(default_factory=_create_counters)
    round_counts: Annotated[dict[str, int], Key("rounds")] = field(default_factory=_create_counters)
    model_time: Annotated[float, Key("model_time")] = 0
    """The simulated time of all runs, in units of `long.length`."""
    core_hours: Annotated[float, Key("core_hours")] = 0
    core_hours_per_run: Annotated[dict[str, float], Key("run_cost")] = field(default_factory=dict)
    """The latest measurement for each configuration."""
    best_member: Annotated[str | None, Key("best_member")] = None
    """The long member with the lowest misfit, as ENSEMBLE/INDEX."""
    default_member: Annotated[str | None, Key("default_member")] = None
    """The long member at the start values."""
    tuned_member: Annotated[str | None, Key("tuned_member")] = None
    """The full-length member at the estimate."""
    best_misfit: Annotated[float | None, Key("best_misfit")] = None
    failed_members: Annotated[list[dict[str, Any]], Key("failed")] = field(default_factory=list)
    """The latest failed members of the committed rounds, as `status` describes them."""
    deferred_runs: Annotated[list[DeferredRun], Key("deferred")] = field(default_factory=list)
    """The runs of committed rounds that no total includes yet."""


def read_summary(campaign: Campaign) -> Summary:
    """Return the summary of `campaign`, in the current schema whatever its format."""
    content = read_json(campaign.summary_file) or {}
    if "format" not in content:
        content = upgrade_summary(campaign, content)
    return deserialize_record(Summary, content, campaign.summary_file)


def write_summary(campaign: Campaign, summary: Summary) -> None:
    """Commit `summary`, and with it the run and checkpoint files that it lists."""
    write_json(campaign.summary_file, serialize_record(summary))
