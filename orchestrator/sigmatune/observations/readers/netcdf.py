"""NetCDF files. Fill values, valid ranges, packing and `_Unsigned` are decoded by netCDF4."""

import mmap
import warnings
from collections import UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import netCDF4
import numpy as np
lazy import xarray as xr

from sigmatune._support.errors import InputError
from sigmatune.observations.readers.classic_header import compute_required_size
from sigmatune.observations.readers.dataset import Dataset, Variable

_MAPPED_SIZES = range(100_000, 50_000_000)
"""Bytes after the header. The library reads 4 MB to open a file by name. In a mapped file it reads
a little past the header, and the whole file counts as memory."""
_CLASSIC_SIGNATURE = b"CDF"
_HEADER_BUFFER_SIZE = 8192
_MAX_CACHED_HEADER_COUNT = 20_000
"""A file is opened once for its times, and again for each observation."""
_RANGE_ATTRIBUTES = frozenset({"valid_range", "valid_min", "valid_max"})
_PACKING_ATTRIBUTES = frozenset({"scale_factor", "add_offset"})
_DECODING_ATTRIBUTES = (
    _RANGE_ATTRIBUTES | _PACKING_ATTRIBUTES | {"_FillValue", "missing_value", "_Unsigned"}
)


class _Attributes(UserDict[str, Any]):
    """The attributes of a variable or file, read on first use, as most are never needed."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner

    @cached_property
    def data(self) -> dict[str, Any]:  # type: ignore[override]
        return self._owner.__dict__

    def get(self, key: str, default: Any = None) -> Any:
        return self.data.get(key, default)


@contextmanager
def open_netcdf(path: Path) -> Iterator[Dataset]:
    """Open the NetCDF file at `path`, refusing one that is truncated. Hold `NETCDF_LOCK`."""
    with _translate_read_errors():
        path = path.absolute()
        file = netCDF4.Dataset(path, memory=_validate_and_map(path))
    with file:
        file.set_auto_chartostring(False)
        variables, sizes = {}, {name: len(dimension) for name, dimension in file.dimensions.items()}
        for name, variable in file.variables.items():
            attributes, dimensions = _Attributes(variable), variable.dimensions
            shape = tuple(sizes[dimension] for dimension in dimensions)
            read = partial(_read_values, variable, attributes)
            variables[name] = Variable(name, dimensions, shape, attributes, read)
        yield Dataset(variables, _Attributes(file))


@contextmanager
def _translate_read_errors() -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"cannot be read: {error.strerror}.") from None
    except (OSError, RuntimeError, EOFError, LookupError) as error:
        cause = getattr(error, "strerror", None) or str(error) or "the header is incomplete"
        raise InputError(f"the file is truncated, corrupt or not NetCDF ({cause}).") from None


def _validate_and_map(path: Path) -> Any:
    """Check the size of a classic file, and return a memory map of it where that is faster."""
    status = path.stat()
    if _count_classic_data_bytes(path, status.st_size, status.st_ctime_ns) not in _MAPPED_SIZES:
        return None
    with path.open("rb", buffering=0) as stream:
        return mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ)


@lru_cache(maxsize=_MAX_CACHED_HEADER_COUNT)
def _count_classic_data_bytes(path: Path, size: int, change_time: int) -> int:
    """Return the bytes after the header of a classic file of `size`, or 0 for another format.

    Raise `InputError` if it is truncated. `change_time` keeps the cache current.
    """
    with path.open("rb", buffering=_HEADER_BUFFER_SIZE) as stream:
        if stream.read(len(_CLASSIC_SIGNATURE)) != _CLASSIC_SIGNATURE:
            return 0  # HDF5 checks its own size.
        stream.seek(0)
        if size < (required_size := compute_required_size(stream)):
            raise InputError(
                f"the file is truncated: it has {size:,} of its {required_size:,} bytes."
            )
        return size - stream.tell()


def _read_values(variable: Any, attributes: Mapping[str, Any], index: Any) -> Any:
    """Return the decoded values of `variable` at `index`, with NaN where one is missing."""
    with _translate_read_errors():
        kind = np.dtype(variable.dtype).kind
        is_plain_float = kind == "f" and _DECODING_ATTRIBUTES.isdisjoint(attributes)
        if is_plain_float or kind not in "fiu":
            variable.set_auto_maskandscale(False)
            values = np.asarray(variable[index])
            # Only the default fill value could be masked, and it exceeds all real data.
            if not is_plain_float or values.max(initial=0) < netCDF4.default_fillvals["f4"]:
                return values
        is_nonconforming = _has_nonconforming_range(variable, attributes)
        decode = _decode_with_xarray if is_nonconforming else _decode_with_netcdf4
        return _mask_inexact_missing_value(
            decode(variable, attributes, index), variable, attributes
        )


def _decode_with_netcdf4(variable: Any, attributes: Mapping[str, Any], index: Any) -> Any:
    variable.set_auto_maskandscale(True)
    with warnings.catch_warnings(action="ignore"):  # It warns of each attribute that it ignores.
        decoded = variable[index]
    values = np.ma.getdata(decoded)
    return np.where(decoded.mask, np.nan, values) if np.ma.is_masked(decoded) else values


def _mask_inexact_missing_value(values: Any, variable: Any, attributes: Mapping[str, Any]) -> Any:
    """Mask a `missing_value` that the libraries ignore, as a double 1e20 on single precision."""
    missing_values = np.ravel(attributes.get("missing_value", ()))
    if (
        variable.dtype.kind != "f"
        or not missing_values.size
        or missing_values.dtype == variable.dtype
    ):
        return values
    with suppress(ValueError):  # Text that is not a number matches no value.
        return np.where(np.isin(values, missing_values.astype(variable.dtype)), np.nan, values)
    return values


def _get_valid_range(attributes: Mapping[str, Any]) -> Any:
    limits = attributes.get("valid_min", -np.inf), attributes.get("valid_max", np.inf)
    stated = np.ravel(attributes.get("valid_range", limits))
    is_usable = stated.size == 2 and stated.dtype.kind in "fiu"
    return stated if is_usable else np.array([-np.inf, np.inf])


def _has_nonconforming_range(variable: Any, attributes: Mapping[str, Any]) -> bool:
    """Return whether netCDF4 would mask valid data by applying the valid range as CF says.

    NCEP's reanalyses give packed integers a range in unpacked units, and older NEMO output has a
    `valid_min` above its `valid_max`.
    """
    stated = [np.asarray(attributes[key]) for key in _RANGE_ATTRIBUTES & attributes.keys()]
    if not stated or "_Unsigned" in attributes:
        return False
    is_packed = variable.dtype.kind in "iu" and not _PACKING_ATTRIBUTES.isdisjoint(attributes)
    lower, upper = _get_valid_range(attributes)
    return bool(lower >= upper) or (is_packed and any(x.dtype.kind == "f" for x in stated))


def _decode_with_xarray(variable: Any, attributes: Mapping[str, Any], index: Any) -> Any:
    """Decode without the valid range, and then apply that to the unpacked values."""
    variable.set_auto_maskandscale(False)
    packed = np.asarray(variable[index])
    encoding = {key: attributes[key] for key in _DECODING_ATTRIBUTES & attributes.keys()}
    with warnings.catch_warnings(action="ignore"):
        dataset = xr.decode_cf(xr.Dataset({"values": ("index", packed.ravel(), encoding)}))
        values = dataset["values"].values.reshape(packed.shape)
    lower, upper = _get_valid_range(attributes)
    if lower >= upper:
        return values
    return np.where((values < lower) | (values > upper), np.nan, values)
