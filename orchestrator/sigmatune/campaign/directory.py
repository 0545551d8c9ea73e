"""The paths and identity of a campaign directory. docs/campaigns.md describes each file."""

import hashlib
import uuid
from pathlib import Path
from platform import python_version
from typing import Any, Self
lazy from importlib.metadata import version

from sigmatune._support.atomic_io import (
    read_json,
    read_with_checksum,
    write_atomically,
    write_json,
    write_with_checksum,
)
from sigmatune._support.errors import InputError
from sigmatune._support.output_directories import is_output_directory, mark_output_directory
from sigmatune.campaign.lease import Lease
from sigmatune.campaign.members import MEANS_DIRECTORY, Member

FORMAT = 2
"""The version of the campaign format that this release writes. It reads all earlier ones."""
TRUTH_LONG, TRUTH_SHORT, TRUTH_STATES = "truth-long", "truth-short", "truth-states"
"""The ensembles that produce a twin experiment's target."""
SIMULATION_FILE = "run.json"
"""What `simulate` was asked to do. A directory that has it is not a campaign."""
_RECORDED_LIBRARIES = ("sigmatune", "numpy", "scipy", "numba", "parsl")


class Campaign:
    """The directory `path`, which need not exist yet."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.lease = Lease(self.path)
        self.identity_file = self.path / "campaign.json"
        self.experiment_file = self.path / "experiment.toml"
        self.site_file = self.path / "site.toml"
        self.summary_file = self.path / "state.json"
        self.target_file = self.path / "target.json"
        self.training_file = self.path / "training.nc"
        self.cancel_file = self.path / "cancelled"
        self.submission_file = self.path / "submitted.json"
        self.log_file = self.path / "driver.log"
        self.members_directory = self.path / "members"
        self.runs_directory = self.path / "runs"
        self.means_directory = self.path / MEANS_DIRECTORY
        self.checkpoints_directory = self.path / "checkpoints"

    @classmethod
    def open(cls, path: Path) -> Self:
        """Return the campaign at `path`. Raise `InputError` if this release cannot read it."""
        campaign = cls(path)
        if not campaign.exists():
            raise InputError(f"{path} is not a campaign: it has no campaign.json.")
        if (stored_format := campaign.read_identity().get("format")) not in range(1, FORMAT + 1):
            raise InputError(
                f"{path} has format {stored_format}, and this sigmatune reads formats 1 to "
                f"{FORMAT}. Upgrade sigmatune."
            )
        if not campaign.experiment_file.exists():
            raise InputError(f"{campaign.experiment_file} is missing.")
        read_with_checksum(campaign.experiment_file)
        return campaign

    def exists(self) -> bool:
        """Return whether the campaign has been created."""
        return self.identity_file.exists()

    def create_directory(self) -> None:
        """Create the directory. Raise `InputError` if it holds files that are not a campaign's."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"--out: {self.path} is a file, not a directory.")
        is_empty = not self.path.exists() or not any(self.path.iterdir())
        is_being_created = (
            is_output_directory(self.path) and not (self.path / SIMULATION_FILE).exists()
        )
        if not (is_empty or self.exists() or is_being_created):
            raise InputError(
                f"--out: {self.path} holds other files. Name a new or empty directory."
            )
        mark_output_directory(self.path)

    def write_identity(self) -> None:
        """Write `campaign.json` with a new id, which completes the campaign's creation."""
        versions = {name: version(name) for name in _RECORDED_LIBRARIES}
        versions["python"] = python_version()
        identity = {"format": FORMAT, "id": uuid.uuid4().hex, "versions": versions}
        write_json(self.identity_file, identity)

    def read_identity(self) -> dict[str, Any]:
        """Return the `format`, `id` and library `versions` in `campaign.json`."""
        return read_json(self.identity_file)

    def write_configuration(self, experiment_toml: str, site_toml: str) -> None:
        """Store the experiment and the site. Only the site has no checksum, and may be edited."""
        write_with_checksum(self.experiment_file, experiment_toml.encode())
        write_atomically(self.site_file, site_toml.encode())

    @property
    def job_tag(self) -> str:
        """The prefix of this campaign's job names. A copy at another path has its own."""
        return compute_job_tag(f"{self.read_identity()['id']} {self.path}")

    def list_members(self, ensemble_name: str) -> list[Member]:
        """Return the members of `ensemble_name` whose directories exist."""
        paths = (self.members_directory / ensemble_name).glob("[0-9]*")
        return [Member(path) for path in sorted(paths, key=str)]

    def list_uncommitted_ensembles(self, round_count: int) -> list[str]:
        """Return the ensembles after round `round_count`, or the truth's if there is no target."""
        if not self.target_file.exists():
            others = sorted(path.name for path in self.members_directory.glob(f"{TRUTH_LONG}-*"))
            return [TRUTH_LONG, *others, TRUTH_SHORT, TRUTH_STATES]
        names = (path.name for path in self.members_directory.glob("[0-9]*"))
        return sorted(name for name in names if parse_round_number(name) > round_count)


def format_ensemble_name(round_number: int, suffix: str = "") -> str:
    """Return the directory name of an ensemble of round `round_number`, such as "0007-check"."""
    return f"{round_number:04}-{suffix}" if suffix else f"{round_number:04}"


def parse_round_number(ensemble_name: str) -> int:
    """Return the round to which `ensemble_name` belongs, or 0 if it belongs to none."""
    prefix = ensemble_name.partition("-")[0]
    return int(prefix) if prefix.isdecimal() else 0


def compute_job_tag(identity: str) -> str:
    """Return a job name prefix of eight characters that is derived from `identity`."""
    return "st" + hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:6]
