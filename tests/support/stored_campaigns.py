"""The campaigns in `tests/campaigns`, and the results that their own release gives for them."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np

import sigmatune

ROOT = Path(__file__).parents[1] / "campaigns"
NAMES = sorted(path.name for path in ROOT.glob("format-1/*/"))
EXPECTED = json.loads((ROOT / "format-1/expected.json").read_text())
EXTRA_ROUNDS = 3


def copy_campaign(name, directory):
    """Copy the format 1 campaign `name` into `directory`, and return the copy's path."""
    (directory / "control").mkdir(exist_ok=True)  # the toy model's, beside the campaign
    return shutil.copytree(ROOT / "format-1" / name, directory / "campaign", symlinks=True)


def resume_campaign(campaign):
    """Resume `campaign` for `EXTRA_ROUNDS` more rounds, and return its dataset."""
    round_count = sum(sigmatune.status(campaign)["rounds"].values())
    return sigmatune.resume(campaign, overrides={"budget.rounds": round_count + EXTRA_ROUNDS})


def hash_array(values):
    """Return a digest of the shape and exact values of the array `values`."""
    return hashlib.sha256(repr(values.tolist()).encode()).hexdigest()[:16]


def compute_platform_fingerprint():
    """Return a digest of round-off in BLAS, LAPACK and libm, on which a chaotic run depends."""
    matrix = np.random.default_rng(0).standard_normal((40, 40))
    products = [np.linalg.eigh(matrix @ matrix.T)[0], np.linalg.svd(matrix)[1], np.exp(matrix[0])]
    return hash_array(np.concatenate(products))
