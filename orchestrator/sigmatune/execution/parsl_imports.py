"""Importing Parsl in a third of its usual time.

Half of that time is typeguard's instrumentation. Much of the rest goes to ZeroMQ and requests,
which tasks that run in threads never use.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

TYPEGUARD_VARIABLE = "TYPEGUARD_DISABLE"


@contextmanager
def minimize_parsl_imports() -> Iterator[None]:
    """Load Parsl's modules without type checks or unused libraries, within the context.

    Users' models and programs never see the environment variable that this sets.
    """
    with ExitStack() as stack:
        if TYPEGUARD_VARIABLE not in os.environ:
            os.environ[TYPEGUARD_VARIABLE] = "1"
            stack.callback(os.environ.pop, TYPEGUARD_VARIABLE, None)
        stack.callback(sys.set_lazy_imports_filter, sys.get_lazy_imports_filter())
        stack.callback(sys.set_lazy_imports, sys.get_lazy_imports())
        sys.set_lazy_imports_filter(_may_import_lazily)
        sys.set_lazy_imports("all")
        yield


def _may_import_lazily(importer: str | None, imported: str, _: object) -> bool:
    """Return whether the module `importer` may defer its import of the module `imported`.

    A package's own modules import each other in cycles, which resolve in one order only.
    """
    package = str(importer).partition(".")[0]
    return package in ("parsl", "typeguard") and imported.partition(".")[0] != package
