import os
import signal
import sys
from pathlib import Path

import pytest
from hypothesis import settings

from support import clusters, commands, core
from support.requirements import require_installed

os.environ["OPENBLAS_NUM_THREADS"] = "1"  # its idle threads spin, and the tests fill every core
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background shell job ignores it
sys.path.append(str(commands.PLUGIN))
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def slurm():
    require_installed(clusters.has_slurm(), "Slurm")
    with clusters.Slurm() as cluster:
        yield cluster


@pytest.fixture
def pbs():
    with clusters.PBS() as cluster:
        yield cluster


@pytest.fixture
def openpbs():
    with clusters.OpenPBS() as cluster:
        yield cluster


@pytest.fixture
def cluster(request):
    """Yield the cluster that `select_clusters` names, and assert that no job is left on it."""
    cluster = request.getfixturevalue(request.param)
    yield cluster
    try:
        commands.wait_until(lambda: not cluster.list_jobs(), 20)
    finally:
        for job in cluster.list_jobs():
            cluster.cancel_job(job)


@pytest.fixture(scope="session")
def core_executables():
    return core.build_executables()


@pytest.fixture
def tiny_experiment(tmp_path, core_executables):
    file = tmp_path / "experiment.toml"
    file.write_text(commands.TINY_CORE)
    return file


@pytest.fixture
def shared_data():
    directory = Path(__file__).parents[2] / "shared" / "data"
    if not directory.is_dir():
        pytest.skip("../shared/data is absent")
    return directory
