"""Site files, and the job scripts and launcher commands that are generated from them."""

import os
import subprocess
import threading
from pathlib import Path

import pytest

from sigmatune import InputError, Interrupted
from sigmatune.execution.machine import Machine, complete_site
from sigmatune.execution.placement import CorePool, TaskContext, find_slots
from sigmatune.execution.queue import create_scheduler
from sigmatune.execution.schedulers.base import JOB_THREADS_VARIABLE, JobRequest
from sigmatune.execution.shell import build_environment
from sigmatune.execution.sites import Site
from sigmatune.model import Run, load_model
from sigmatune.worker.failures import classify_exception


def load_extended_site(directory, name, settings='account = "abc123"'):
    """Load a file in `directory` that extends the site `name` with `settings`."""
    (directory / "custom.toml").write_text(f'extends = "{name}"\n{settings}')
    return Site.load(directory / "custom.toml")


def build_directives(site, core_count, threads=1):
    """Return the directives of a job of `core_count` cores on `site`, checking its syntax."""
    scheduler = create_scheduler(complete_site(site))
    request = JobRequest("job", "true", core_count, 3600, Path("/a b/log"), threads=threads)
    script = scheduler.build_script(request)
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    lines = (line.partition(" ") for line in script.splitlines())
    return {directive for prefix, _, directive in lines if prefix == scheduler.directive_prefix}


# The expected directives are from each centre's documentation, which the site files cite.
@pytest.mark.parametrize(
    ("name", "core_count", "expected"),
    [
        ("perlmutter", 256, ["--qos=regular", "--constraint=cpu", "--nodes=2", "--account=abc123"]),
        ("perlmutter", 4, ["--qos=shared", "--constraint=cpu", "--ntasks=4"]),
        ("derecho", 200, ["-q main", "-l select=2:ncpus=128:mpiprocs=128:ompthreads=1"]),
        ("alpine", 128, ["--partition=acpu", "--qos=cpu-normal", "--constraint=ib", "--nodes=2"]),
        ("frontera", 96, ["--partition=small", "--nodes=2", "--ntasks=112"]),
        ("frontera", 113, ["--partition=normal", "--nodes=3"]),
        ("stampede3", 96, ["--partition=skx", "--nodes=2", "--ntasks=96"]),
        ("levante", 96, ["--partition=compute", "--nodes=1", "--exclusive"]),
        ("levante", 1, ["--partition=shared", "--ntasks=1"]),
    ],
)
def test_job_script_follows_site_documentation(tmp_path, name, core_count, expected):
    directives = build_directives(load_extended_site(tmp_path, name), core_count)
    assert set(expected) <= directives
    assert not any(text.startswith(("--mem", "--export")) for text in directives)  # TACC's rule


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("slurm", ["--nodes=2", "--ntasks-per-node=3", "--cpus-per-task=4", "--mem-per-cpu=2048M"]),
        ("pbs", ["-l select=2:ncpus=12:mpiprocs=3:ompthreads=4:model=rome:mem=24576mb"]),
    ],
)
def test_job_script_requests_threads_and_memory(tmp_path, name, expected):
    settings = 'cores_per_node = 16\nwalltime = "1 hour"\nmemory_per_core = "2 GiB"\n'
    site = load_extended_site(tmp_path, name, settings + 'chunk_resources = ["model=rome"]')
    assert set(expected) <= build_directives(site, core_count=24, threads=4)


@pytest.mark.parametrize(
    ("name", "offset", "ranks", "threads", "expected"),
    [
        ("derecho", 130, 2, 1, "mpiexec -host b -n 2 -ppn 2 --cpu-bind list:2:3"),
        ("derecho", 8, 2, 4, "mpiexec -host a -n 2 -ppn 2 --cpu-bind list:8-11:12-15"),
        ("frontera", 128, 28, 1, "ibrun -n 28 -o 128 task_affinity"),
        ("frontera", 128, 7, 4, "ibrun -n 7 -o 32 task_affinity"),
        ("slurm", 0, 200, 1, "srun --nodes=2 --ntasks=200 --exact"),
        ("slurm", 0, 2, 4, "srun --cpus-per-task=4 --nodes=1 --ntasks=2"),
        ("perlmutter", 0, 1, 1, "srun --network=no_vni --nodes=1"),
        ("perlmutter", 0, 256, 1, "srun --nodes=2"),
    ],
)
def test_build_launcher_selects_the_members_cores(
    tmp_path, monkeypatch, name, offset, ranks, threads, expected
):
    task_count = 128 // threads
    (tmp_path / "nodes").write_text("a\n" * task_count + "b\n" * task_count)
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodes"))
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", f"{task_count}(x2)")
    monkeypatch.setenv(JOB_THREADS_VARIABLE, str(threads))
    for variable in ("PBS_JOBID", "SLURM_JOB_ID"):
        monkeypatch.setenv(variable, str(threads))
    context = TaskContext(Site.load(name), offset, threading.Event(), threads=threads)
    assert " ".join(context.build_launcher(ranks)).startswith(expected)


def test_missing_node_file_is_a_machine_fault(tmp_path, monkeypatch):
    monkeypatch.setenv("PBS_JOBID", "9.deleted")
    monkeypatch.setenv("PBS_NODEFILE", str(tmp_path / "nodes"))
    with pytest.raises(Interrupted, match="current job could not be read") as error:
        TaskContext(Site.load("pbs"), 0, threading.Event()).build_launcher(1)
    assert classify_exception(error.value, is_run_complete=False).ending == "interrupted"


@pytest.mark.parametrize(
    ("cores_per_node", "ranks", "threads", "expected"),
    [
        ([48, 48], 20, 1, [0, 20, 48, 68]),
        ([48] * 5, 96, 1, [0, 96]),
        ([12, 4], 16, 1, [0]),
        ([12, 4, 8, 8], 16, 1, [0, 16]),
        ([10, 10, 10, 10], 5, 4, [0]),
    ],
)
def test_find_slots_packs_members_without_overlap(cores_per_node, ranks, threads, expected):
    assert [slot.start for slot in find_slots(cores_per_node, ranks, threads)] == expected


def test_core_pool_reserves_disjoint_slots():
    pool = CorePool([4])
    with pool.reserve(2) as first_offset, pool.reserve(1, threads=2) as second_offset:
        assert (first_offset, second_offset) == (0, 2)


@pytest.mark.parametrize(
    "key", ["account", "queue", "qos", "modules", "options", "chunk_resources"]
)
@pytest.mark.parametrize("text", ["a; touch x", "$(touch x)", "a\\n#SBATCH --qos=x", "a'b", "`a`"])
def test_load_rejects_shell_syntax_in_directive_values(tmp_path, key, text):
    lists = {
        "options": f'["-{text}"]',
        "modules": f'["{text}"]',
        "chunk_resources": f'["a={text}"]',
    }
    with pytest.raises(InputError, match=f"custom.toml: {key}.*goes into job scripts"):
        load_extended_site(tmp_path, "slurm", f"{key} = {lists.get(key, f'"{text}"')}")


def test_build_environment_keeps_values_and_path_through_login_shell(monkeypatch):
    text = "$(echo no) 'a' \"b\"\n;"
    monkeypatch.setenv("PATH", f"/opt/user bin:{os.environ['PATH']}")
    site = Site(setup="export FROM_SETUP=yes", environment={"TEXT": text})
    environment = build_environment(site)
    assert (environment["TEXT"], environment["FROM_SETUP"]) == (text, "yes")
    assert environment["PATH"].startswith("/opt/user bin:")


def test_build_environment_reports_failed_module():
    with pytest.raises(InputError, match="setup or modules failed"):
        build_environment(Site(modules=["no-such-module"]))


def test_load_resolves_relative_paths_from_the_file_that_states_them(tmp_path):
    (tmp_path / "group").mkdir()
    (tmp_path / "group/base.toml").write_text(
        'launcher = ["bin/launch", "a/b"]\npaths = { obs = "data", home = "$HOME/x" }'
    )
    site = load_extended_site(tmp_path, "group/base.toml", 'cache = "builds"')
    assert site.paths == {"obs": str(tmp_path / "group/data"), "home": "$HOME/x"}
    assert site.launcher == [str(tmp_path / "group/bin/launch"), "a/b"]
    assert (site.cache_directory, site.compiler) == (tmp_path / "builds", "mpifort")


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("perlmuter", "", "Did you mean 'perlmutter'"),
        ("custom.toml", "", "circular"),
        ("derecho", "", "charges jobs to an account"),
        ("slurm", 'launcher = ["srun", "{rank}"]', "Did you mean 'ranks'"),
        ("slurm", 'launcher = ["srun -n {ranks}"]', "one item for each word"),
        ("local", 'queue = "debug"', "queue requires a scheduler"),
        ("slurm", 'address = "0.0.0.0"', "one address"),
        ("slurm", 'partition = "debug"', "Did you mean 'queue'"),
        ("slurm", "walltime = 12", "with a unit"),
        ("slurm", "memory_per_core = 2000", "memory_per_core.*with its unit"),
        ("frontera", 'driver = "job"', "requires submit_from_jobs"),
    ],
)
def test_load_names_the_invalid_setting(tmp_path, name, settings, message):
    with pytest.raises(InputError, match=message):
        complete_site(load_extended_site(tmp_path, name, settings))


@pytest.mark.parametrize(("requested", "expected"), [(1, 1), (3, 3), (32, 32), (96, 96), (97, 96)])
def test_rank_counts_rounds_unsupported_count_down(requested, expected):
    assert load_model({"adapter": "held-suarez", "ranks": requested}).rank_counts(2) == [expected]


@pytest.mark.parametrize(
    ("core_count", "member_count", "days", "expected"),
    [(2, 9, 400, 1), (2, 1, 400, 2), (36, 9, 400, 4), (128, 9, 0.125, 1)],
)
def test_choose_ranks_minimizes_makespan_at_acceptable_efficiency(
    core_count, member_count, days, expected
):
    model, run = load_model({"adapter": "held-suarez"}), Run({}, days * 86400, 0, [], 0)
    machine, counts = Machine(Site(cores_per_node=core_count)), model.rank_counts(core_count)
    ranks = machine.choose_ranks(
        counts, lambda ranks: model.seconds(run, ranks), member_count, False
    )
    assert ranks == expected


def test_choose_ranks_rejects_member_far_larger_than_local_host():
    with pytest.raises(InputError, match=r"needs 4000 cores \(ranks = 1000, threads = 4\)"):
        Machine(Site(cores_per_node=2)).choose_ranks([1000], lambda _: None, 1, False, threads=4)
