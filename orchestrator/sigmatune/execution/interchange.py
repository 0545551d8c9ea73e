"""Runs Parsl's interchange outside the terminal's process group, and exits with the driver."""

import logging
import os
import runpy
import sys
import threading
import time

from sigmatune.execution.parsl_imports import minimize_parsl_imports


def _exit_with_parent(parent_pid: int) -> None:
    """Exit this process once `parent_pid` is no longer its parent."""
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    os.setpgrp()
    logging.raiseExceptions = False  # a full disk would fill the terminal with tracebacks
    threading.Thread(target=_exit_with_parent, args=[int(sys.argv[1])], daemon=True).start()
    with minimize_parsl_imports():
        runpy.run_module("parsl.executors.high_throughput.interchange", run_name="__main__")
