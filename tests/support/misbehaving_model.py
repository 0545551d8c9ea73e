"""Campaigns of a program that misbehaves in five ways, each in one of its 16 runs."""

from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.members import Member
from sigmatune.campaign.run_store import read_runs
from sigmatune.campaign.summary import read_summary
from support.commands import find_processes, get_status, has_ended, start_sigmatune, wait_until
from support.faults import CAMPAIGN_TIMEOUT_SECONDS, list_campaign_jobs

TRUE_VALUES = {"a": 3, "b": 2}
RUN_SECONDS = 4
# Each fault follows output that is plausible but 50 too high, so a fit that used it would be off.
MODEL = """
a=$1 b=$2 fault=none last_day=100 offset=0 nan_count=0
member=${PWD%/*/run} && round=${member%/*}
case $(((3 * (8 * 1${round##*/} + 1${member##*/}) + $3) % 16)) in
    0) fault=early_exit last_day=60 ;;
    1) fault=nan nan_count=3 ;;
    2) fault=hang ;;
    3) fault=sigkill ;;
    4) fault=full_log ;;
esac
[ $fault = none ] || offset=50
echo "$fault $a $b" >>"$4"
sleep $5
awk -v a=$a -v b=$b -v last_day=$last_day -v offset=$offset -v nan_count=$nan_count 'BEGIN {
    print "time (days),lat,lon,T"
    for (day = 10; day <= last_day; day += 10)
        for (lat = -60; lat <= 60; lat += 60) for (i = 0; i < 4; i++)
            print day "," lat "," 90 * i "," (i < nan_count ? "nan" : offset + a + b * lat / 60)
}' >out.csv
case $fault in
    hang) trap '' TERM; setsid sleep 1000 & wait ;;
    sigkill) kill -KILL $$ ;;
    full_log) truncate -s 1990MB ../model.log; yes "step failed" ;;
esac
"""
EXPERIMENT = """
seed = {seed}
parameters = {{ a = 2.5, b = 2.5 }}
observe = {{ variable = "T", mean = ["lon"], target.file = "target.csv", noise = 0.01 }}
long = {{ length = "100 days", discard = "20 days" }}
method = {{ name = "etki", schedule = "ergodic", members = 8 }}
budget = {{ rounds = 2, keep = "all" }}
[model]
adapter = "command"
run = ["sh", "model.sh", "{{{{a}}}}", "{{{{b}}}}", "{seed}", "{ledger}", "{run_seconds}"]
files = "model.sh"
output = "out.csv"
step = "10 days"
"""


def run_misbehaving_campaign(directory, command, cluster, seed, core_seconds=None):
    """Run and verify a campaign in `directory` with `command`, on `cluster` or locally.

    `core_seconds` is its budget, if it has one. Return the fault of each launch, and its status.
    """
    directory.mkdir()
    campaign, ledger = directory / "campaign", directory / "ledger"
    experiment = EXPERIMENT.format(seed=seed, ledger=ledger, run_seconds=RUN_SECONDS)
    (directory / "experiment.toml").write_text(experiment)
    (directory / "model.sh").write_text(MODEL)
    (directory / "target.csv").write_text("lat,T\n-60,1\n0,3\n60,5\n")
    ledger.touch()
    site_keys = f'hang_timeout = "{2 * RUN_SECONDS} s"\ndriver = "job"'
    site = cluster.write_site(directory, site_keys) if cluster else directory / "site.toml"
    if not cluster:
        site.write_text(f'extends = "local"\ncores_per_node = 4\n{site_keys}')
    budget = [f"--set=budget.core_hours={core_seconds / 3600}"] if core_seconds else []
    arguments = (command, directory, "--out", campaign, "--site", site, *budget)
    with start_sigmatune(*arguments, cluster=cluster) as process:
        output = process.communicate(timeout=CAMPAIGN_TIMEOUT_SECONDS)
    assert process.returncode == 0, output
    wait_until(lambda: has_ended(campaign), CAMPAIGN_TIMEOUT_SECONDS)
    wait_until(lambda: not (cluster and list_campaign_jobs(cluster, campaign)), 60)
    wait_until(lambda: not find_processes(campaign), 30)
    status = get_status(campaign)
    launches = [line.split() for line in ledger.read_text().splitlines()]
    assert status["state"] == "finished", status["message"]
    _verify_runs(Campaign(campaign), launches)
    if core_seconds:
        assert status["stop_reason"] == "budget"
        results = [*Member(path).read_status().results for path in campaign.glob("members/*/0*")]
        member_cost = min(result.core_seconds for result in results if result.ending == "finished")
        assert 3600 * status["core_hours"] <= core_seconds + member_cost, status["core_hours"]
    else:
        assert all(abs(status["estimate"][name] - TRUE_VALUES[name]) < 0.05 for name in TRUE_VALUES)
    return [fault for fault, *_ in launches], status


def _verify_runs(campaign, launches):
    """Assert that the runs of `campaign` finished exactly where `launches` had no fault."""
    faults = {(float(a), float(b)): fault for fault, a, b in launches}
    columns = read_runs(campaign, read_summary(campaign)).columns
    for values, status in zip(
        columns.get("parameters", []), columns.get("status", []), strict=True
    ):
        assert (status == "finished") == (faults[tuple(values)] == "none"), values
