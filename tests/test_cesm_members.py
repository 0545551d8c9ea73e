"""Single members of the `cesm` adapter, on a mock whose output shows the inputs that it read."""

import os
import subprocess
from dataclasses import replace

import netCDF4
import numpy as np
import pytest

from sigmatune.model import InputError, ObservationSpec, Run, Segment, Toolchain, load_model
from sigmatune_models.cesm.settings import find_literals
from support import cime

HOUR, DAY, YEAR = 3600, 86400, 365 * 86400


class MemberError(Exception):
    pass


class Harness:
    """Calls the adapter as the worker does, without a campaign."""

    def __init__(self, directory, version="2.1", **xml):
        self.directory, self.segment_count = directory, 0
        self.case = cime.make_case(directory, version, **xml)
        self.toolchain = Toolchain("", [], dict(os.environ), directory, {})

    def install(self, parameters=(), **settings):
        self.model = load_model({"adapter": "cesm", "case": str(self.case), **settings})
        self.model.installation = self.model.install(self.toolchain, parameters)
        return self

    def run_segment(self, run, resume=None, kill_after="", launcher=(), **options):
        self.segment_count += 1
        (directory := self.directory / f"segment{self.segment_count}").mkdir()
        shared = self.directory / "shared"
        segment = Segment(
            run, directory, 1, self.toolchain, launcher, shared, resume, 30, **options
        )
        command = self.model.prepare(segment)
        environment = os.environ | command.environment | {"MOCK_CIME_KILL_AFTER": kill_after}
        process = subprocess.run(
            command.argv, cwd=directory, env=environment, capture_output=True, text=True
        )
        failure = self.model.diagnose(directory, process.returncode, process.stderr)
        if failure and not kill_after:
            raise MemberError(f"{failure.cause}\n{process.stdout}{process.stderr}")
        return directory

    def run_member(self, run, **options):
        return self.model.collect(run, [self.run_segment(run, **options)])

    def observe(self, run, **options):
        """Return the first value of each observation of `run`."""
        return get_values(self.run_member(run, **options))

    def count_calls(self, name):
        return len((self.directory / "bld" / name).read_text().split())


def get_values(result):
    return [series.values.flat[0] for series in result.observed.values()]


def build_run(length, discard=None, observe=("T",), parameters=None, seed=1, **options):
    tables = [{"variable": spec} if isinstance(spec, str) else spec for spec in observe]
    specs = [ObservationSpec.parse({"mean": ["lat", "lon"], **table}) for table in tables]
    return Run(parameters or {}, length, discard, specs, seed, **options)


def write_initial_file(path, date=20010701, second=21600):
    with netCDF4.Dataset(path, "w") as dataset:
        dataset.createDimension("time", 1)
        for name, value in {"date": date, "datesec": second, "T": 280}.items():
            dataset.createVariable(name, "i4", "time")[:] = value
    return path


def write_parameter_file(directory):
    (directory / "inputdata").mkdir()
    with netCDF4.Dataset(path := directory / "inputdata/clm5_params.nc", "w") as dataset:
        dataset.createDimension("pft", 4)
        dataset.createDimension("string_length", 8)
        names = np.array(["bare    ", "pine    ", "oak     ", "c3_grass"], "S8").view("S1")
        dataset.createVariable("pftname", "S1", ("pft", "string_length"))[:] = names.reshape(4, 8)
        dataset.createVariable("medlynslope", "f8", "pft")[:] = [1, 2, 4, 8]
        dataset.createVariable("fff", "f8")[...] = 0.5
    return path


@pytest.mark.parametrize("version", ["2.1", "3", "e3sm"])
def test_member_continues_from_a_restart_that_coincides_with_history(tmp_path, version):
    write_parameter_file(tmp_path)
    ice = {"COMP_ICE": "mpassi"} if version == "e3sm" else {}
    harness = Harness(tmp_path, version, COMP_LND="clm", **ice).install()
    run = build_run(4 * DAY, 0, ["DATE", {"variable": "GPP", "output": "clm"}], windows=4)
    killed = harness.run_segment(run, kill_after="0001-01-03-00000")
    assert harness.model.progress(killed) == 2 * DAY  # the set of day 3 is incomplete
    result = harness.model.collect(run, [killed, harness.run_segment(run, resume=killed)])
    assert result.observed["DATE"].values.ravel() == pytest.approx(
        [10101, 10102, 10103, 10104], rel=1e-12
    )
    assert result.observed["GPP"].values.ravel() == pytest.approx([15] * 4)


def test_branch_from_a_coupled_state_starts_at_a_whole_day_and_continues(tmp_path):
    harness = Harness(tmp_path, "e3sm", COMP_ICE="mpassi", COMP_GLC="cism").install()
    states = harness.run_member(build_run(5 * DAY, 0, windows=2, keep_states=True)).states
    assert [state.name for state in states] == ["0001-01-03-00000", "0001-01-06-00000"]
    run = build_run(3 * DAY, 2 * DAY, ["DATE"], start=states[0])
    killed = harness.run_segment(run, kill_after="0001-01-04-00000")
    result = harness.model.collect(run, [killed, harness.run_segment(run, resume=killed)])
    assert get_values(result) == pytest.approx([10105], rel=1e-12)


def test_restarts_of_a_one_year_run_are_at_whole_days(tmp_path):
    harness = Harness(tmp_path, COMP_GLC="cism").install()
    assert harness.model.progress(harness.run_segment(build_run(YEAR, 0))) == 360 * DAY


def test_trial_run_of_a_nuopc_case_spans_its_longest_coupling_interval(tmp_path):
    model = Harness(tmp_path, "3", COMP_GLC="cism").install().model
    assert model.list_trial_lengths(build_run(YEAR, 0)) == [DAY]
    with pytest.raises(InputError, match="GLC_NCPL sets, 86400 s"):
        model.validate_run(build_run(3 * HOUR))


@pytest.mark.parametrize("user_line", ["", "analytic_ic_type = 'held_suarez_1994'"])
def test_forecast_starts_from_the_state_and_date_of_its_file(tmp_path, user_line):
    harness = Harness(tmp_path, RUN_STARTDATE="1979-01-01")
    (harness.case / "user_nl_cam").write_text(user_line)
    start = write_initial_file(tmp_path / "initial.nc")
    run = build_run(18 * HOUR, None, ["DATE", "T"], start=start)
    assert harness.install().observe(run) == pytest.approx([20010702, 280], rel=1e-12)


def test_forecast_rejects_a_date_outside_the_calendar(tmp_path):
    start = write_initial_file(tmp_path / "initial.nc", date=20040229)
    with pytest.raises(InputError, match=r"2004-02-29.*NO_LEAP"):
        Harness(tmp_path).install().run_segment(build_run(HOUR, start=start))


def test_branch_case_depends_on_seed_and_initial_file(tmp_path):
    parent = Harness(tmp_path / "parent").install()
    (state,) = parent.run_member(build_run(DAY, 0, keep_states=True)).states
    reference = {"RUN_REFCASE": "member", "RUN_REFDATE": "0001-01-02", "RUNDIR": str(state)}
    harness = Harness(tmp_path, RUN_TYPE="branch", **reference).install()
    original = {file: file.read_bytes() for file in state.iterdir()}
    first, second, repeated = (harness.observe(build_run(DAY, 0, seed=n)) for n in (1, 2, 1))
    assert first == repeated != second
    assert first == pytest.approx(second, rel=1e-4)
    start = write_initial_file(tmp_path / "initial.nc")
    assert harness.observe(build_run(HOUR, start=start)) == pytest.approx([280])
    assert {file: file.read_bytes() for file in state.iterdir()} == original


@pytest.mark.parametrize(
    ("user_line", "options", "variable", "message"),
    [
        ("nhtfrq(1) = -6", "", "zmconv_ke", "overrides nhtfrq: atm_in has -6 instead of 48"),
        ("", "zmconv_ke=7", "zmconv_ke", "overrides zmconv_ke.*CAM_NAMELIST_OPTS"),
        ("", "pertlim=0", "zmconv_ke", "overrides pertlim"),
        ("", "", "dtime", "dtime = 2.5 is not in the input files"),
    ],
)
def test_member_rejects_an_overridden_setting(tmp_path, user_line, options, variable, message):
    harness = Harness(tmp_path, CAM_NAMELIST_OPTS=options)
    (harness.case / "user_nl_cam").write_text(user_line)
    with pytest.raises(MemberError, match=message):
        harness.install([variable]).run_segment(build_run(DAY, 0, parameters={variable: 2.5}))


@pytest.mark.parametrize(
    ("variable", "expected"),
    [("ah", ["2"]), ("ah&del2_nml", ["1"]), ("x(3)", ["5", "7"]), ("X", ["5", "6", "5", "7"])],
)
def test_find_literals_applies_groups_indices_and_repeat_counts(variable, expected):
    text = "&del2_nml\n ah = 1\n x = 3*5, 7\n x(2) = 6\n/\n&gm_nml\n ah = 2\n/\n"
    assert [literal.text for literal in find_literals(text, variable)] == expected


def test_member_clears_every_other_history_stream(tmp_path):
    harness = Harness(tmp_path, "e3sm")
    (harness.case / "user_nl_eam").write_text("fincl14 = 'U'\nnhtfrq(14) = -1")
    observe = [{"variable": "FSNT - FLNT", "surface": "land"}, {"variable": "T", "pressure": 500}]
    run = build_run(DAY, 0, [*observe, {"function": "metrics.py:jet"}])
    with pytest.raises(InputError, match="jet: list the history fields"):
        harness.install().run_segment(run)
    directory = harness.install(function_inputs={"jet": ["U"]}).run_segment(run)
    namelist = cime.parse_assignments((directory / "atm_in").read_text())
    assert namelist["fincl1"] == "'FLNT:A', 'FSNT:A', 'LANDFRAC:A', 'PS:A', 'T:A', 'U:A'"
    assert namelist["fincl2"] == namelist["fincl14"] == "' '"


def test_gregorian_years_include_leap_days(tmp_path):
    harness = Harness(tmp_path, CALENDAR="GREGORIAN", RUN_STARTDATE="2000-01-01").install()
    run = build_run(2 * YEAR, YEAR, [{"variable": "DATE", "months": 12}])
    assert harness.observe(run) == pytest.approx([20011216], rel=1e-12)


def test_months_are_selected_when_the_spin_up_ends_within_a_month(tmp_path):
    run = build_run(33 * DAY, 29 * DAY, [{"variable": "DATE", "months": 2}])
    assert Harness(tmp_path).install().observe(run) == pytest.approx([10201.5], rel=1e-12)


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (build_run(2 * YEAR, 0, [{"variable": "T", "months": "DJF"}], windows=4), "month 12"),
        (build_run(40 * DAY, 0, [{"variable": "TEMP", "output": "ocn"}]), "first of a month"),
        (build_run(DAY, 0, [{"variable": "x", "output": "mpassi"}]), "cannot be observed"),
        (build_run(DAY, 0, [{"variable": "x", "output": "clm"}]), "no component 'clm'"),
    ],
)
def test_validate_run_rejects_unobtainable_observations(tmp_path, run, message):
    model = Harness(tmp_path, COMP_OCN="mom", COMP_ICE="mpassi").install().model
    with pytest.raises(InputError, match=message):
        model.validate_run(run)


def test_mom_parameters_keep_their_case_and_replace_the_users(tmp_path):
    harness = Harness(tmp_path, "3", COMP_OCN="mom")
    (harness.case / "user_nl_mom").write_text("KD = 1\nKPP%\nN_SMOOTH = 1\n%KPP\n")
    parameters = {"kd": 0.25, "passes": 3.0}
    harness.install(parameters, set={"mom.KD": "kd", "mom.KPP%N_SMOOTH": "passes"})
    observe = [{"variable": "TEMP", "output": "*.mom6.h.native.*"}, "MONTH"]
    actual = harness.observe(build_run(59 * DAY, 31 * DAY, observe, parameters))
    assert actual == pytest.approx([3.25, 2])


@pytest.mark.parametrize(("name", "settings"), [("KD", {}), ("diffusivity", {"KD": "diffusivity"})])
def test_install_refuses_a_mom_parameter_without_its_prefix(tmp_path, name, settings):
    harness = Harness(tmp_path, "3", COMP_ATM="datm", COMP_OCN="mom")
    with pytest.raises(InputError, match=r'as "mom\.KD"'):
        harness.install([name], set=settings)


def test_land_parameter_file_is_edited_in_a_copy(tmp_path):
    original = write_parameter_file(tmp_path)
    original_bytes, parameters = original.read_bytes(), {"slope": 3.0, "factor": 10.0}
    harness = Harness(tmp_path, COMP_ATM="datm", COMP_LND="clm").install(
        parameters,
        set={"paramfile.medlynslope(Oak)": "slope", "paramfile.fff": "slope"},
        multiply={"paramfile.medlynslope(1:2)": "factor"},
    )
    assert harness.observe(build_run(DAY, 0, ["GPP"], parameters)) == pytest.approx([59])
    assert original.read_bytes() == original_bytes
    for key, message in {
        "medlynslop": "Did you mean 'medlynslope'",
        "medlynslope(elm)": "no plant type 'elm'",
        "medlynslope(4)": "numbered 0 to 3",
        "fff(oak)": "does not depend on the plant type",
    }.items():
        with pytest.raises(InputError, match=message):
            harness.install(["slope"], set={f"paramfile.{key}": "slope"})


def test_xml_and_integer_parameters_reach_the_model_or_are_rejected(tmp_path):
    parameters = {"co2": 0.5, "zmconv_num_cin": 2.0, "count": 3.0}
    targets = {"xml.ccsm_co2_ppmv": "co2", "xml.CPL_COUNT": "count"}
    harness = Harness(tmp_path).install(parameters, set=targets)
    run = build_run(
        HOUR, None, ["T"], parameters, start=write_initial_file(tmp_path / "initial.nc")
    )
    assert harness.observe(run) == pytest.approx([282.5])
    with pytest.raises(MemberError, match=r"CPL_COUNT = 3 instead of 3\.7"):
        harness.run_segment(replace(run, parameters=parameters | {"count": 3.7}))


@pytest.mark.parametrize(("variable", "preview_count"), [("zmconv_ke_lnd", 2), ("zmconv_ke", 3)])
def test_short_members_reuse_namelists_unless_values_are_derived(tmp_path, variable, preview_count):
    harness = Harness(tmp_path).install([variable])
    start = write_initial_file(tmp_path / "initial.nc")
    for value in (0.5, 1.25, 2.0):
        run = build_run(HOUR, None, ["T"], {variable: value}, start=start)
        assert harness.observe(run) == pytest.approx([280 + value])
    assert (harness.count_calls("previews"), harness.count_calls("clones")) == (preview_count, 1)


def test_case_launcher_is_used_only_in_a_members_own_job(tmp_path):
    harness = Harness(tmp_path, ranks=4, NTHRDS=2, MACHINE_LAUNCHER="echo mpibind {}").install()
    assert (harness.model.rank_counts(64), harness.model.threads) == ([4], 2)
    for has_own_job, expected in [(True, "mpibind 4"), (False, "site")]:
        run = build_run(HOUR)
        directory = harness.run_segment(run, launcher=["echo", "site"], has_own_job=has_own_job)
        assert subprocess.check_output(
            ["zcat", *directory.glob("cesm.log.*")], text=True
        ).startswith(expected)
