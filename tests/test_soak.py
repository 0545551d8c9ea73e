"""A short version of benchmarks/soak.py."""

from support import faults
from support.clusters import select_clusters


@select_clusters("slurm")
def test_run_matches_reference_estimate_under_random_faults(cluster, core_executables, tmp_path):
    arguments, campaign = faults.build_core_arguments(tmp_path), tmp_path / "campaign"
    estimate = faults.compute_reference_estimate(tmp_path, arguments)
    injector = faults.FaultInjector(cluster, campaign, arguments, "run", 0, tmp_path)
    injector.max_outage_seconds = 3
    kinds = [kind for kind in faults.ALL_FAULTS if kind not in ("wall time", "full disk")]
    assert injector.run_with_faults(kinds, max_fault_count=5).total() >= 3
    faults.verify_campaign(campaign, estimate, cluster)
