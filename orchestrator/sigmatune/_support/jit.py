"""Numba decorators with the options that all compiled kernels share."""

from collections.abc import Callable
from typing import Any, cast

from numba import njit


def jit_compile[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` with caching, without the GIL, and with IEEE division by zero."""
    return cast(F, njit(cache=True, nogil=True, error_model="numpy")(function))


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Compile `function` inline: otherwise Numba cannot cache a caller that passes a function."""
    return cast(F, njit(inline="always")(function))
