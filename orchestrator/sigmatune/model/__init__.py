"""The adapter contract, and all else that an adapter imports from sigmatune."""

from sigmatune._support.atomic_io import (
    NETCDF_LOCK,
    create_relative_symlink,
    read_json,
    read_tail,
    write_json,
)
from sigmatune._support.durations import Duration, WallTime, to_model_time
from sigmatune._support.errors import CampaignError, InputError, format_suggestion, resolve_name
from sigmatune._support.output_directories import is_output_directory
from sigmatune._support.resources import get_resource_path
from sigmatune._support.toml_io import (
    PathPattern,
    add_error_context,
    ensure_list,
    find_file,
    find_files,
)
from sigmatune._support.types import Array
from sigmatune.model.adapter import (
    Command,
    ExternalModel,
    Failure,
    InProcessModel,
    Model,
    Result,
    Run,
    Segment,
    Settings,
    State,
    Toolchain,
    load_adapters,
    load_model,
)
from sigmatune.observations.specs import ObservationSpec
from sigmatune.observations.vectors import Series
lazy from sigmatune._support.jit import jit_compile, jit_inline
lazy from sigmatune.observations.reduction import reduce_output

__all__ = [
    "NETCDF_LOCK",
    "Array",
    "CampaignError",
    "Command",
    "Duration",
    "ExternalModel",
    "Failure",
    "InProcessModel",
    "InputError",
    "Model",
    "ObservationSpec",
    "PathPattern",
    "Result",
    "Run",
    "Segment",
    "Series",
    "Settings",
    "State",
    "Toolchain",
    "WallTime",
    "add_error_context",
    "create_relative_symlink",
    "ensure_list",
    "find_file",
    "find_files",
    "format_suggestion",
    "get_resource_path",
    "is_output_directory",
    "jit_compile",
    "jit_inline",
    "load_adapters",
    "load_model",
    "read_json",
    "read_tail",
    "reduce_output",
    "resolve_name",
    "to_model_time",
    "write_json",
]
