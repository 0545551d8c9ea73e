"""The size that a classic NetCDF file must have, according to its header.

The NetCDF library returns zeros past the end of a truncated classic file, and does not expose the
offsets of the variables. The grammar is that of the NetCDF Classic Format Specification.
"""

import math
from typing import BinaryIO

_TYPE_SIZES = {1: 1, 2: 1, 3: 2, 4: 4, 5: 4, 6: 8, 7: 1, 8: 2, 9: 4, 10: 8, 11: 8}
_WORD_SIZE = 4


class _HeaderReader:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        version = stream.read(_WORD_SIZE)[-1]
        self.count_size = 8 if version == 5 else 4
        self.offset_size = 4 if version == 1 else 8

    def read_integer(self, size: int) -> int:
        if len(content := self._stream.read(size)) < size:
            raise EOFError
        return int.from_bytes(content)

    def read_count(self) -> int:
        return self.read_integer(self.count_size)

    def read_list_length(self) -> int:
        self.read_integer(_WORD_SIZE)  # The tag of the list.
        return self.read_count()

    def skip_array(self, item_size: int = 1) -> None:
        self._stream.seek(_pad_to_word(item_size * self.read_count()), 1)

    def skip_attributes(self) -> None:
        for _ in range(self.read_list_length()):
            self.skip_array()
            self.skip_array(_TYPE_SIZES[self.read_integer(_WORD_SIZE)])

    def read_dimension_size(self) -> int:
        self.skip_array()
        return self.read_count()

    def read_variable(self, dimension_sizes: list[int]) -> tuple[bool, int, int]:
        """Return whether the variable has records, its offset, and its bytes in one record."""
        self.skip_array()
        shape = [dimension_sizes[self.read_count()] for _ in range(self.read_count())]
        self.skip_attributes()
        item_size = _TYPE_SIZES[self.read_integer(_WORD_SIZE)]
        self.read_count()  # The stored size, which overflows for large variables.
        offset = self.read_integer(self.offset_size)
        return 0 in shape, offset, item_size * math.prod(size for size in shape if size)


def compute_required_size(stream: BinaryIO) -> int:
    """Return the bytes that the classic file in `stream` must have.

    Raise `EOFError` if the header is truncated, and `LookupError` if it is corrupt.
    """
    header = _HeaderReader(stream)
    record_count = header.read_count()
    dimension_sizes = [header.read_dimension_size() for _ in range(header.read_list_length())]
    header.skip_attributes()
    variables = [header.read_variable(dimension_sizes) for _ in range(header.read_list_length())]
    sizes = [size for has_records, _, size in variables if has_records]
    record_size = sizes[0] if len(sizes) == 1 else sum(map(_pad_to_word, sizes))
    return max(
        (
            offset + size + ((record_count - 1) * record_size if has_records else 0)
            for has_records, offset, size in variables
            if record_count or not has_records
        ),
        default=0,
    )


def _pad_to_word(size: int) -> int:
    return size + -size % _WORD_SIZE
