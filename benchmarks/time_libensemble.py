"""Runs ./model.sh in libEnsemble, a directory for each: time_libensemble.py MEMBERS WORKERS"""

import multiprocessing
import sys
import time
from pathlib import Path

import numpy as np
from libensemble.alloc_funcs.give_pregenerated_work import give_pregenerated_sim_work
from libensemble.executors import Executor
from libensemble.libE import libE


def run_member(inputs, _, specs, info):
    info["executor"].submit(app_name="model", app_args=repr(inputs["a"].item())).wait()
    return np.array([float(Path("out.csv").read_text().split()[1])], specs["out"])


if __name__ == "__main__":
    multiprocessing.set_start_method("fork")  # a fork server's workers escape the CPU accounting
    members, workers = map(int, sys.argv[1:])
    Executor().register_app(str(Path("model.sh").resolve()), "model")
    points = np.zeros(members, [("a", float), ("sim_id", int), ("sim_started", bool)])
    points["a"] = points["sim_id"] = range(members)
    directory_options = {"sim_dirs_make": True, "ensemble_dir_path": f"e{time.time_ns()}"}
    history, *_ = libE(
        {"sim_f": run_member, "in": ["a"], "out": [("y", float)]},
        {},
        {"sim_max": members},
        alloc_specs={"alloc_f": give_pregenerated_sim_work},
        libE_specs={"comms": "local", "nworkers": workers} | directory_options,
        H0=points,
    )
    assert np.array_equal(history["y"], points["a"])
