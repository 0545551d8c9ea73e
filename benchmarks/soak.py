"""Campaigns under seeded faults, each of which must end as if there had been none.

sudo python benchmarks/soak.py slurm|pbs|openpbs FAULTS [core|toy]    random faults, run and submit
python benchmarks/soak.py writes                                     a crash at each write
python benchmarks/soak.py models                                     a model that misbehaves

`core` is the Held-Suarez core, and `toy` a model that needs almost no CPU time.
Random faults require root, to mount small disks. `pbs` is the mock. `openpbs` uses, stops and
restarts the server of $PBS_CONF_FILE, which must serve nothing else.
"""

import itertools
import shutil
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support import clusters, faults
from support.misbehaving_model import run_misbehaving_campaign

CLUSTER_TYPES = {"slurm": clusters.Slurm, "pbs": clusters.PBS, "openpbs": clusters.OpenPBS}
EXPERIMENT_BUILDERS = {"core": faults.build_core_arguments, "toy": faults.build_toy_arguments}
COMMANDS = ("run", "submit")
BUDGET_CORE_SECONDS = {"run": 45, "submit": 60}
"""Less than the 16 runs of the misbehaving model cost, so that each runs out."""
MAX_FAULTS_PER_CAMPAIGN = 36


def run_random_faults(cluster, directory, min_fault_count, model):
    """Run concurrent campaigns of `model` on `cluster` until `min_fault_count` faults have hit."""
    arguments = EXPERIMENT_BUILDERS[model](directory)
    estimate = faults.compute_reference_estimate(directory, arguments)
    seeds, totals = itertools.count(), {command: Counter() for command in COMMANDS}

    def run_campaigns(command):
        while sum(map(Counter.total, totals.values())) < min_fault_count:
            seed = next(seeds)
            (disk := directory / f"disk-{seed}").mkdir()
            with faults.mount_small_disk(disk):
                campaign = disk / "campaign"
                injector = faults.FaultInjector(
                    cluster, campaign, arguments, command, seed, directory
                )
                try:
                    injected = injector.run_with_faults(faults.ALL_FAULTS, MAX_FAULTS_PER_CAMPAIGN)
                    faults.verify_campaign(campaign, estimate, cluster)
                except Exception:
                    traceback.print_exc()
                    shutil.copytree(campaign, directory / f"failed-{seed}", symlinks=True)
                    raise
                shutil.copy(campaign / "driver.log", directory / f"campaign-{seed}.log")
            totals[command] += injected
            counts = f"{injected.total()} faults, {injector.start_count} starts"
            print(f"seed {seed}, {command}: passed with {counts}", flush=True)

    with ThreadPoolExecutor(len(COMMANDS)) as threads:
        list(threads.map(run_campaigns, COMMANDS))
    for command, total in totals.items():
        print(f"{command}: {total.total()} faults: {dict(total)}")


def run_write_crashes(slurm, directory):
    """Crash the driver at every write of a campaign under `directory`, locally and on `slurm`."""
    arguments = faults.build_core_arguments(directory)
    estimate = faults.compute_reference_estimate(directory, arguments)
    for cluster, site in ((None, "local"), (slurm, slurm.write_site(directory))):
        campaign = directory / ("slurm" if cluster else "local")
        argv = ("run", *arguments, "--out", campaign, "--site", site)
        crash_count = faults.crash_at_every_write(
            campaign.with_suffix(".txt"), *argv, cluster=cluster
        )
        faults.verify_campaign(campaign, estimate, cluster)
        print(f"{campaign.name}: passed with {crash_count} crashes", flush=True)


def run_misbehaving_models(slurm, directory):
    """Run the misbehaving model under `directory` with each command, site and kind of budget."""
    cases = itertools.product((None, slurm), COMMANDS, (False, True))
    for seed, (cluster, command, has_budget) in enumerate(cases):
        budget = BUDGET_CORE_SECONDS[command] if has_budget else None
        launches, status = run_misbehaving_campaign(
            directory / str(seed), command, cluster, seed, budget
        )
        cost = f"{3600 * status['core_hours']:.0f} core-seconds of {budget or 'unlimited'}"
        site = "slurm" if cluster else "local"
        print(f"{site}, {command}: passed with {cost}: {dict(Counter(launches))}", flush=True)


def main(mode, min_fault_count=200, model="core"):
    """Run the soak `mode`: a name in `CLUSTER_TYPES`, "writes" or "models"."""
    start_time, directory = time.monotonic(), Path(tempfile.mkdtemp(prefix="soak"))
    print(f"logs are in {directory}", flush=True)
    with CLUSTER_TYPES["slurm" if mode in ("writes", "models") else mode]() as cluster:
        if mode == "writes":
            run_write_crashes(cluster, directory)
        elif mode == "models":
            run_misbehaving_models(cluster, directory)
        else:
            run_random_faults(cluster, directory, int(min_fault_count), model)
    print(f"{(time.monotonic() - start_time) / 60:.0f} minutes")


if __name__ == "__main__":
    main(*sys.argv[1:])
