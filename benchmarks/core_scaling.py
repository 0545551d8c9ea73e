"""Predict the core's speed-up on many ranks at T42 L30, and check the model on two.

    python benchmarks/core_scaling.py two-ranks|many-ranks
    python benchmarks/core_scaling.py node-bytes --baseline CHECKOUT_OF_0.1.0

The ranks really run, time-sliced on the local cores, and report their CPU time outside MPI waits,
their messages, bytes and barriers. `shared_memory_ranks` divides them into nodes. Time-slicing
evicts each rank's cache between barriers, so the work includes fetching its data from other cores.
The costs of communication below are assumptions, not measurements. Use an idle machine.
"""

import argparse
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from core_speed import build_baseline

from sigmatune_models.held_suarez.build import PRECISIONS
from sigmatune_models.held_suarez.ranks import Grid
from support import core

BARRIER_SECONDS, MESSAGE_SECONDS = 5e-6, 5e-6
"""The latency of a barrier within a node, and of a message between nodes."""
ALLREDUCE_SECONDS_PER_STEP = 20e-6 / 6
NETWORK_BYTES_PER_SECOND = 12e9
"""100 Gbit/s for each node and direction, shared by its ranks."""
NODE_BYTES_PER_SECOND = 150e9
"""The total rate between the cores of one node."""
WARM_UP_STEPS = 2
"""The core's `profile` excludes these."""
BIND_TO_CORES = {
    "OMPI_MCA_hwloc_base_binding_policy": "core",
    "PRTE_MCA_hwloc_default_binding_policy": "core",
    "OMPI_MCA_mpi_yield_when_idle": "0",
}
"""As on a cluster, each rank keeps one core, also while it waits."""
LOCAL_TRANSPORT = {"OMPI_MCA_btl": "self,vader", "OMPI_MCA_pml": "^ucx", "OMPI_MCA_osc": "sm"}
"""Probing for networks would take most of the time of a run on 96 ranks."""
RANK_COUNT, NODE_RANK_COUNT = 96, 48
BASELINE_DECOMPOSITION = {"groups": 16, "team": 6, "shared_memory": False}
"""Release 0.1.0's for 96 ranks. Its transposes use no shared memory once they span two nodes."""
PROFILE_KEYS = ("work_seconds", "messages", "bytes", "barriers", "wall_seconds")


def profile_core(directory, precision, step_count, **namelist):
    """Run `step_count` steps in `precision`; return each of `PROFILE_KEYS` per step, by rank."""
    namelist |= {"stop_step": WARM_UP_STEPS + step_count, "profile": True}
    log = core.run_core(core.build_executables()[precision], directory, **namelist)
    return {key: np.array(re.findall(rf" {key} +(\S+)", log), float) for key in PROFILE_KEYS}


def predict_step_seconds(profile, cross_core_bytes, node_count):
    """Return the wall time of a step with `profile` on `node_count` nodes, with no overlap.

    `cross_core_bytes` is what all ranks exchange in a step, by message or through shared memory.
    """
    return (
        profile["work_seconds"].max()
        + profile["barriers"].max() * BARRIER_SECONDS
        + profile["messages"].max() * MESSAGE_SECONDS
        + ALLREDUCE_SECONDS_PER_STEP
        + profile["bytes"].sum() / (node_count * NETWORK_BYTES_PER_SECOND)
        + cross_core_bytes / (node_count * NODE_BYTES_PER_SECOND)
    )


def count_cross_core_bytes(directory, precision, decomposition):
    """Return the bytes per step that the ranks of `decomposition` send without shared memory."""
    return profile_core(directory, precision, 1, shared_memory=False, **decomposition)[
        "bytes"
    ].sum()


def profile_on_core(core_index, directory, precision, step_count, **namelist):
    """Return `profile_core` with every rank on `core_index`, to which this thread stays bound."""
    os.sched_setaffinity(0, {core_index})
    return profile_core(directory / f"core{core_index}", precision, step_count, **namelist)


def compare_two_ranks(directory, precision, decomposition, cross_core_bytes, step_count=36):
    """Return two ranks' step time, their speed-up, and the relative errors of two predictions.

    A virtual core's speed varies by half within seconds, and two ranks advance at the speed of
    the slower core. The ranks are therefore time-sliced on each of the two cores at once, and the
    slower gives the first prediction for the parallel run of `step_count` steps that follows. The
    second takes the work from that run, so it tests only the model of imbalance and communication.
    """
    arguments = {"directory": directory, "precision": precision, "step_count": step_count}
    core_indices = sorted(os.sched_getaffinity(0))[:2]
    with ThreadPoolExecutor(len(core_indices)) as pool:
        profile = partial(profile_on_core, **arguments, **decomposition)
        time_sliced = list(pool.map(profile, core_indices))
    with patch.dict(core.ENVIRONMENT, BIND_TO_CORES):
        parallel = profile_core(**arguments, **decomposition)
    measured = parallel["wall_seconds"].max()
    serial = profile_core(**arguments)["work_seconds"][0]
    predict = partial(predict_step_seconds, cross_core_bytes=cross_core_bytes, node_count=1)
    predictions = np.array([max(map(predict, time_sliced)), predict(parallel)])
    return measured, serial / measured, *(predictions / measured - 1)


def check_two_ranks(directory, precision, repeat_count=40):
    """Print the median of `repeat_count` comparisons of each decomposition in `precision`.

    They alternate, so that each decomposition meets every load that the host has meanwhile.
    """
    decompositions = {"groups": 2}, {"team": 2}
    cases = [(each, count_cross_core_bytes(directory, precision, each)) for each in decompositions]
    samples = [
        [compare_two_ranks(directory, precision, *case) for case in cases]
        for _ in range(repeat_count)
    ]
    quartiles = np.percentile(samples, [25, 50, 75], axis=0).swapaxes(0, 1)
    for decomposition, rows in zip(decompositions, quartiles, strict=True):
        (*_, low, _), (measured, speed_up, error, same_run_error), (*_, high, _) = rows
        print(
            f"{precision} {decomposition}: measured {1e3 * measured:.2f} ms, speed-up "
            f"{speed_up:.2f}, prediction {error:+.0%} (quartiles {low:+.0%}, {high:+.0%}), "
            f"or {same_run_error:+.0%} from the same run's work",
            flush=True,
        )


def predict_many_ranks(directory, precision, repeat_count=3, step_count=48):
    """Print the predicted step time in `precision` of 32 ranks, and of 96 on one and two nodes.

    Each time is the minimum of `repeat_count` interleaved runs of `step_count` steps.
    """
    decompositions = {count: select_decomposition(precision, count) for count in (32, RANK_COUNT)}
    cross_core_bytes = {
        count: count_cross_core_bytes(directory, precision, decomposition)
        for count, decomposition in decompositions.items()
    }
    serial_samples = []
    profiles = {(32, 1): [], (RANK_COUNT, 1): [], (RANK_COUNT, 2): []}
    for _ in range(repeat_count):
        for (rank_count, node_count), samples in profiles.items():
            serial_samples.append(profile_core(directory, precision, step_count)["work_seconds"][0])
            namelist = decompositions[rank_count] | {
                "shared_memory_ranks": rank_count // node_count
            }
            samples.append(profile_core(directory, precision, step_count, **namelist))
    serial = min(serial_samples)
    for (rank_count, node_count), samples in profiles.items():
        profile = min(samples, key=lambda sample: sample["work_seconds"].max())
        seconds = predict_step_seconds(profile, cross_core_bytes[rank_count], node_count)
        print(
            f"{precision} {decompositions[rank_count]} on {node_count} node(s): work",
            *(f"{1e6 * sample['work_seconds'].max():.0f}" for sample in samples),
            f"us, {profile['barriers'].max():.0f} barriers, {profile['messages'].max():.0f} "
            f"messages, {profile['bytes'].sum() / 1e6:.2f} MB between nodes of "
            f"{cross_core_bytes[rank_count] / 1e6:.1f}; predicted {1e6 * seconds:.0f} us against "
            f"{1e6 * serial:.0f}: {serial / seconds:.1f}x",
            flush=True,
        )


def select_decomposition(precision, rank_count):
    """Return the adapter's `groups` and `team` for `rank_count` ranks in `precision`."""
    return Grid(42, 30, precision).select_decomposition(rank_count)._asdict()


def count_node_bytes(executable, directory, step_count=48, **namelist):
    """Return the bytes per step that `executable` sends between two nodes of consecutive ranks.

    Open MPI's monitoring counts every message of `step_count` steps, and those of the start-up.
    """
    monitoring = {
        "OMPI_MCA_pml_monitoring_enable": "1",
        "OMPI_MCA_pml_monitoring_enable_output": "3",
        "OMPI_MCA_pml_monitoring_filename": str(directory / "messages"),
    }
    with patch.dict(core.ENVIRONMENT, monitoring):
        core.run_core(executable, directory, stop_step=step_count, **namelist)
    files = list(directory.glob("messages.*.prof"))
    assert len(files) == RANK_COUNT, f"Open MPI wrote {len(files)} monitoring files"
    records = re.findall(
        r"^E\t(\d+)\t(\d+)\t(\d+) bytes", "".join(map(Path.read_text, files)), re.M
    )
    senders, receivers, byte_counts = np.array(records, int).T
    is_remote = senders // NODE_RANK_COUNT != receivers // NODE_RANK_COUNT
    return byte_counts[is_remote].sum() / step_count


def compare_node_bytes(directory, precision, baseline_checkout):
    """Print the bytes between two nodes in `precision`, beside those of `baseline_checkout`."""
    baseline_executable = build_baseline(baseline_checkout, directory, precision)
    baseline = count_node_bytes(
        baseline_executable, directory / "baseline", **BASELINE_DECOMPOSITION
    )
    current = count_node_bytes(
        core.build_executables()[precision],
        directory / "current",
        shared_memory_ranks=NODE_RANK_COUNT,
        **select_decomposition(precision, RANK_COUNT),
    )
    print(
        f"{precision}: {current / 1e6:.2f} MB a step between nodes, baseline "
        f"{baseline / 1e6:.2f} MB ({current / baseline:.2f})",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=["two-ranks", "many-ranks", "node-bytes"])
    parser.add_argument("--baseline", type=Path, help="a checkout of release 0.1.0")
    parser.add_argument("--precision", choices=PRECISIONS, help="default: both")
    arguments = parser.parse_args()
    if arguments.benchmark == "node-bytes" and not arguments.baseline:
        parser.error("node-bytes requires --baseline")
    core.ENVIRONMENT.update(LOCAL_TRANSPORT)
    for precision in [arguments.precision] if arguments.precision else PRECISIONS:
        with TemporaryDirectory() as directory:
            match arguments.benchmark:
                case "two-ranks":
                    check_two_ranks(Path(directory), precision)
                case "many-ranks":
                    predict_many_ranks(Path(directory), precision)
                case "node-bytes":
                    compare_node_bytes(Path(directory), precision, arguments.baseline)


if __name__ == "__main__":
    main()
