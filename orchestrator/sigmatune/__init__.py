"""Calibrate expensive chaotic models with few long runs. docs/api.md describes these names."""

import logging
import os

from sigmatune._support.errors import CampaignError, InputError, Interrupted, SigmatuneError
lazy from sigmatune.api import (
    cancel,
    check,
    import_runs,
    init,
    observe,
    open_campaign,
    open_chains,
    open_emulator,
    refit,
    report,
    resume,
    run,
    simulate,
    sites,
    status,
    submit,
)
lazy from sigmatune.inference.likelihoods.correlation import CorrelationIntegral
lazy from sigmatune.inference.likelihoods.filtering import KalmanFilter
lazy from sigmatune.problem.calibrator import Calibrator
lazy from sigmatune.problem.function_sampling import sample

__all__ = [
    "Calibrator",
    "CampaignError",
    "CorrelationIntegral",
    "InputError",
    "Interrupted",
    "KalmanFilter",
    "SigmatuneError",
    "cancel",
    "check",
    "import_runs",
    "init",
    "observe",
    "open_campaign",
    "open_chains",
    "open_emulator",
    "refit",
    "report",
    "resume",
    "run",
    "sample",
    "simulate",
    "sites",
    "status",
    "submit",
]

# HDF5 locks the files that it opens, and fails on cluster filesystems that have no `flock`.
os.environ.setdefault("HDF5_USE_FILE_LOCKING", "FALSE")
logging.getLogger(__name__).addHandler(logging.NullHandler())
