"""Models that misbehave, inputs that change, and the user's files, under the `command` adapter.

The default model writes T = 250 + 9 p and the target is 257, so the optimum is p = 7 / 9.
"""

import os
import shutil
import time
from pathlib import Path

import netCDF4
import pytest

import sigmatune as api
from sigmatune import CampaignError, InputError
from support import commands

OPTIMUM = 7 / 9
MODEL_KEYS = 'run = "sh model.sh {{p}}"\nlinks = ["model.sh"]'
RESTART_KEYS = f'{MODEL_KEYS}\nrestart = "restart.dat"'
RECORD_LAUNCH = 'echo >>"$PROJECT/launches"\n'
# The first member is at the start value, so these are the second and later ones.
IS_SECOND_POINT = '[ "$1" != 0.5 ] && { mkdir "$PROJECT/p" && echo $1 >"$PROJECT/p/p"; sleep 0.05; grep -qx $1 "$PROJECT/p/p"; }'  # noqa: E501


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in an empty project directory, which models know as $PROJECT."""
    directory = tmp_path / "project"
    directory.mkdir()
    monkeypatch.chdir(directory)
    monkeypatch.setenv("PROJECT", str(directory))
    monkeypatch.setenv("PATH", f"{directory / 'bin'}{os.pathsep}{os.environ['PATH']}")
    return directory


def format_model(offset=250):
    return f"""awk -v p="$1" 'BEGIN {{
        print "lat,T"; for (lat = -60; lat <= 60; lat += 60) print lat "," {offset} + 9 * p
    }}' >out.csv\n"""


def format_series_model(last_day):
    return f"""awk -v p="$1" 'BEGIN {{
        print "time (days),lat,T"
        for (day = 0; day <= {last_day}; day += 10)
            for (lat = -60; lat <= 60; lat += 60) print day "," lat "," 250 + 9 * p
    }}' >out.csv\n"""


def format_target(value=257):
    return f"lat,T (K)\n-60,{value}\n0,{value}\n60,{value}\n"


def write_files(texts):
    for name, text in texts.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def write_project(script=None, model_keys=MODEL_KEYS, output="out.csv", tables="", site_keys=""):
    experiment = f"""
        parameters.p = {{ start = 0.5, lower = 0 }}
        long = {{ length = "400 days", discard = "200 days" }}
        {tables}
        [model]
        adapter = "command"
        output = "{output}"
        {model_keys}
        [[observe]]
        variable = "T"
        mean = ["lon"]
        target.file = "target.csv"
        noise = "0.5 K"
    """
    site = f'extends = "local"\ncores_per_node = 2\npoll = "0.02 seconds"\n{site_keys}\n'
    texts = {"experiment.toml": experiment, "site.toml": site, "target.csv": format_target()}
    write_files(texts | {"model.sh": script or format_model()})


def run_campaign(output_directory="campaign", **options):
    return api.run("experiment.toml", output_directory, site="site.toml", **options)


def assert_converged(result, expected=OPTIMUM):
    assert result.stop_reason == "converged"
    assert result.estimate.item() == pytest.approx(expected, abs=0.01)


def list_failures():
    return [member for member in api.status("campaign")["members"] if member["state"] == "failed"]


def count_launches():
    return len(Path("launches").read_text().splitlines()) if Path("launches").exists() else 0


# A result must be earned


@pytest.mark.parametrize("last_day", [0, 200])
def test_run_fails_if_output_ends_early(last_day):
    write_project("echo stopped early\n" + format_series_model(last_day))
    with pytest.raises(CampaignError, match="stopped early"):
        run_campaign()
    write_files({"model.sh": format_series_model(400)})
    assert_converged(api.resume("campaign"))


def test_run_fails_with_model_log_if_history_is_empty():
    script = "echo 'model diagnostic 4711'; cp source.nc history.nc"
    write_project(script, f'{MODEL_KEYS}\nfiles = ["source.nc"]', output="history.nc")
    with netCDF4.Dataset("source.nc", "w") as history:
        history.createDimension("time", None)
        history.createVariable("time", "f8", ("time",)).units = "days since 0001-01-01"
        history.createVariable("T", "f8", ("time",)).units = "K"
    with pytest.raises(CampaignError, match="model diagnostic 4711"):
        run_campaign()
    assert list_failures()[0]["last_lines"] == "model diagnostic 4711"
    assert "index out of range" not in list_failures()[0]["cause"]
    assert Path(list_failures()[0]["log"]).read_text() == "model diagnostic 4711\n"


@pytest.mark.parametrize("key", ['files = ["*.csv"]', 'pre_run = "cp $PROJECT/out.csv ."'])
def test_run_fails_if_only_stale_output_exists(key):
    write_project("exit 0", f"{MODEL_KEYS}\n{key}")
    write_files({"out.csv": format_target()})
    with pytest.raises(CampaignError, match=r"wrote no out\.csv"):
        run_campaign()


@pytest.mark.parametrize(
    "fault",
    [
        "exit 1",
        "kill -KILL $$",
        "echo 'No space left on device'; exit 1",
        r"printf 'T\n255\n' >out.csv",
        "sed -i '$d' out.csv",
        "sed -i '$s/,.*/,nan/' out.csv",
    ],
)
def test_run_converges_without_faulty_member(fault):
    write_project(f"{format_model()}if {IS_SECOND_POINT}; then {RECORD_LAUNCH}{fault}; fi\n")
    assert_converged(run_campaign())
    assert len(list_failures()) == 1
    assert 1 <= count_launches() <= 2


def test_run_excludes_member_with_nan_longitudes():
    script = f"""
        nan_count=0
        if {IS_SECOND_POINT}; then nan_count=3; fi
        awk -v p="$1" -v nan_count=$nan_count 'BEGIN {{
            print "lat,lon,T"
            for (lat = -60; lat <= 60; lat += 60) for (i = 0; i < 4; i++)
                print lat "," 90 * i "," (i < nan_count ? "nan" : 247 + 2 * i + 9 * p)
        }}' >out.csv
    """
    write_project(script)
    assert_converged(run_campaign())
    assert len(list_failures()) == 1


# Changed inputs


def test_run_applies_changed_target_to_stored_runs():
    write_project()
    assert_converged(run_campaign())
    write_files({"target.csv": format_target(259)})
    with pytest.raises(InputError, match=r"target\.csv has changed.*--from"):
        run_campaign()
    assert_converged(run_campaign("second", reuse="campaign"), 1)


def test_reuse_refuses_changed_import():
    experiment = """
        model = { adapter = "python-inline", file = "model.py" }
        parameters.p = { start = 0.5, lower = 0 }
        observe = { variable = "T", target.file = "target.csv", noise = 0.2 }
        long.length = 1
    """
    model = "import physics\ndef run(values):\n    return {'T': physics.OFFSET + 9 * values['p']}"
    texts = {"experiment.toml": experiment, "model.py": model, "target.csv": "T\n257\n"}
    write_files(texts | {"physics.py": "OFFSET = 250"})
    assert_converged(api.run(".", "campaign"))
    write_files({"physics.py": "OFFSET = 249.25"})
    with pytest.raises(InputError, match=r"physics\.py has changed"):
        api.run(".", "second", reuse="campaign")
    assert_converged(api.run(".", "third"), 7.75 / 9)


def test_resume_refuses_changed_program_on_path():
    write_project("solver $1", tables="budget.long_runs = 2")
    write_files({"bin/solver": "#!/bin/sh\n" + format_model()})
    Path("bin/solver").chmod(0o755)
    run_campaign()
    write_files({"bin/solver": "#!/bin/sh\n" + format_model(248)})
    with pytest.raises(InputError, match="solver has changed"):
        api.resume("campaign", overrides={"budget.long_runs": 50})


def test_resume_reruns_a_failed_first_round_if_the_model_has_changed():
    script = f'[ "$1" = 0.5 ] || exit 1\n{format_model()}'
    write_project(script, tables='method = { name = "uki", schedule = "ergodic" }')
    with pytest.raises(CampaignError):
        run_campaign()
    write_files({"model.sh": format_model(248)})
    api.resume("campaign", overrides={"budget.rounds": 1})
    assert run_campaign("clean", overrides={"budget.rounds": 1}).estimate.equals(
        api.open_campaign("campaign").estimate
    )


def test_resume_refuses_changed_model_if_a_failed_campaign_has_rounds():
    script = f"case $PWD in */0001/*) ;; *) exit 1;; esac\n{format_model()}"
    write_project(script, tables='method = { name = "uki", schedule = "ergodic" }')
    with pytest.raises(CampaignError):
        run_campaign()
    write_files({"model.sh": format_model(248)})
    with pytest.raises(InputError, match=r"model\.sh has changed"):
        api.resume("campaign")


@pytest.mark.parametrize("transfer", [shutil.move, shutil.copytree])
def test_resume_follows_moved_or_copied_project(project, monkeypatch, transfer):
    write_project(tables="budget.long_runs = 2")
    run_campaign()
    monkeypatch.chdir(transfer(project, project.with_name("new")))
    if project.exists():
        (project / "model.sh").write_text("exit 1")
    assert_converged(api.resume("campaign", overrides={"budget.long_runs": 50}))
    assert_converged(run_campaign(overrides={"budget.long_runs": 50}))


# Retries and budgets


def test_killed_member_continues_while_its_restart_advances():
    script = 'echo >>restart.dat; [ "$(wc -l <restart.dat)" -gt 3 ] || kill -KILL $$\n'
    hooks = """pre_run = 'echo pre >>"$PROJECT/hooks"'\npost_run = 'echo post >>"$PROJECT/hooks"'"""
    write_project(script + format_model(), f"{RESTART_KEYS}\n{hooks}")
    assert api.simulate(".", "trial", site="site.toml")["T"].values == pytest.approx(254.5)
    assert Path("hooks").read_text().split() == ["pre", "post"]


@pytest.mark.parametrize("restart", ["[ -f restart.dat ] || echo 100", "echo 100"])
def test_killed_member_fails_if_its_restart_does_not_advance(restart):
    write_project(f"{RECORD_LAUNCH}{restart} >restart.dat\nkill -KILL $$", RESTART_KEYS)
    with pytest.raises(CampaignError, match="SIGKILL"):
        api.simulate(".", "trial", site="site.toml")
    assert count_launches() == 3


@pytest.mark.parametrize("key", ["pre_run", "post_run"])
def test_failing_hook_fails_the_member(key):
    write_project(model_keys=f'{MODEL_KEYS}\n{key} = "echo no grid; false; true"')
    with pytest.raises(CampaignError, match=f"(?s){key} exited with status 1.*no grid"):
        api.simulate(".", "trial", site="site.toml")


def test_threads_reach_the_model_and_hooks_bypass_the_launcher():
    keys = f'{MODEL_KEYS}\nthreads = 2\npost_run = "test -z $LAUNCHED"'
    script = f'[ "$OMP_NUM_THREADS" = 2 ] || exit 1\n{format_model()}'
    write_project(script, keys, site_keys='launcher = ["env", "LAUNCHED=1"]')
    assert api.simulate(".", "trial", site="site.toml")["T"].size == 3


def test_inactivity_timeout_counts_log_and_kills_silent_model():
    script = "for i in 1 2 3 4 5 6; do echo step $i; sleep 0.3; done; sleep 60"
    write_project(script, site_keys='hang_timeout = "1 second"\nretries = 0')
    with pytest.raises(CampaignError, match=r"(?s)wrote nothing for 1 s .*step 6"):
        api.simulate(".", "trial", site="site.toml")


def test_oversized_log_fails_the_member_and_is_truncated(monkeypatch):
    monkeypatch.setattr("sigmatune.worker.commands.MAX_LOG_BYTES", 100_000)
    write_project("seq 100000\n" + format_model(), site_keys="retries = 0")
    with pytest.raises(CampaignError, match=r"(?s)log exceeded the limit.*99999"):
        api.simulate(".", "trial", site="site.toml")
    assert Path("trial/members/simulation/000/1/model.log").stat().st_size < 100_000


def test_first_round_respects_core_hours():
    tables = f"""
        method = {{ name = "etki", schedule = "ergodic", members = 30 }}
        budget.core_hours = {0.25 / 3600}
    """
    write_project(f"{RECORD_LAUNCH}sleep 0.25\n{format_model()}", tables=tables)
    run_campaign()
    assert count_launches() <= 2
    assert api.status("campaign")["stop_reason"] == "budget"


def test_model_that_ignores_sigterm_ends_after_driver_is_killed():
    write_project("trap '' TERM; for i in $(seq 300); do echo >>$PROJECT/pulse; sleep 0.2; done")
    arguments = ("run", ".", "--out", "campaign", "--site", "site.toml")
    with commands.start_sigmatune(*arguments) as driver:
        try:
            commands.wait_until(Path("pulse").exists)
        finally:
            driver.kill()
    commands.wait_until(lambda: time.time() - Path("pulse").stat().st_mtime > 1, 22)


def test_rank_count_far_above_core_count_is_refused():
    site_keys = """launcher = ["sh", "-c", 'echo >>"$PROJECT/launches"; exit 1']"""
    write_project(model_keys=f"{MODEL_KEYS}\nranks = 100000", site_keys=site_keys)
    with pytest.raises(InputError, match="100000"):
        run_campaign()
    assert count_launches() == 0


# The user's files, and what real models need


@pytest.mark.parametrize("sibling", ["notes", "lease", "lease/1"])
def test_unrelated_output_directory_is_preserved(sibling):
    write_project()
    texts = {"campaign/shared/data.txt": "data", f"campaign/{sibling}/contract.txt": "contract"}
    write_files(texts)
    with pytest.raises(InputError, match="other files"):
        run_campaign()
    assert {str(p): p.read_text() for p in Path("campaign").rglob("*") if p.is_file()} == texts


def test_files_wildcard_excludes_the_campaign():
    keys = 'run = "sh model.sh {{p}}"\nfiles = ["*"]'
    write_project(model_keys=keys, tables='budget.keep = "all"')
    assert_converged(run_campaign("runs/first"))
    assert not list(Path().glob("runs/first/members/*/*/*/run/runs/*"))


def test_check_accepts_monthly_output():
    script = """awk -v p="$1" -v days="$2" 'BEGIN {
        split("31 28 31 30 31 30 31 31 30 31 30 31", month_days)
        print "time (days),lat,T"
        for (month = 0; (day += month_days[month % 12 + 1]) <= days; month++)
            for (lat = -60; lat <= 60; lat += 60) print day "," lat "," 250 + 9 * p
    }' >out.csv; echo $2 >>"$PROJECT/launches" """
    write_project(script, 'run = "sh model.sh {{p}} {{days}}"\nlinks = ["model.sh"]')
    api.check(".", site="site.toml")
    assert max(map(int, Path("launches").read_text().split())) == 31


def test_integer_parameter_reaches_template_and_namelist_as_integer():
    keys = f'{MODEL_KEYS}\nnamelist = "input.nml"'
    write_project(f'echo $1 $(cat input.nml) >"$PROJECT/received"\n{format_model()}', keys)
    write_files({"input.nml": "&physics p = 5 /"})
    overrides = {"parameters.p": {"start": 3, "lower": 1, "upper": 9, "type": "integer"}}
    api.simulate(".", "trial", site="site.toml", overrides=overrides)
    assert Path("received").read_text() == "3 &physics p = 3 /\n"
    api.check(".", site="site.toml", overrides=overrides)
    assert Path("received").read_text() == "4 &physics p = 4 /\n"


@pytest.mark.parametrize("length", ["14 months", "2001-03-01"])
def test_length_in_months_or_as_end_date_follows_the_calendar(length):
    keys = f"""{MODEL_KEYS}\ncalendar = "standard"\nstart_date = 2000-01-01
        pre_run = 'echo {{{{months}}}} {{{{days}}}} >"$PROJECT/received"'"""
    write_project(model_keys=keys)
    api.simulate(".", "trial", site="site.toml", overrides={"long.length": length})
    assert Path("received").read_text() == "14 425\n"


@pytest.mark.parametrize(
    "script", [format_model(), format_series_model(3650).replace("+= 10", "+= 730")]
)
def test_run_of_many_years_needs_no_yearly_output(script):
    """The model writes its own mean, or a record every second year."""
    write_project(script)
    assert_converged(run_campaign(overrides={"long.length": "10 years", "long.discard": "0 days"}))


def test_observation_reads_only_its_own_output_file():
    write_project(format_model() + "sed 's/,2/,3/' out.csv >ocean.csv")
    overrides = {"observe.1.output": "ocean.csv"}
    result = api.simulate(".", "trial", site="site.toml", overrides=overrides)
    assert result["T"].values == pytest.approx(354.5)
