"""Resource directories that are distributed with the package."""

from pathlib import Path
from typing import Literal

_PACKAGE_DIRECTORY = Path(__file__).resolve().parents[1]


def get_resource_path(name: Literal["examples", "fortran", "site_configs"]) -> Path:
    """Return the resource directory `name`, in a source checkout or in an installed wheel."""
    if _PACKAGE_DIRECTORY.parent.name == "orchestrator":
        return _PACKAGE_DIRECTORY.parents[1] / name
    return _PACKAGE_DIRECTORY / "bundled" / name
