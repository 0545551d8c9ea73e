"""A mock of the scripts of a CESM 2.1, CESM 3 or E3SM case. `cime_model` mocks its executable.

Each script is a two-line file that calls `main`. They reproduce the behaviour of the real ones:
misleading exit statuses, settings that clones inherit, and the precedence of namelist sources.
The XML variables are stored as JSON.
"""

import gzip
import json
import os
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

STEP, DAY = 1800, 86400
SECONDS_PER_OPTION = {"nsteps": STEP, "nseconds": 1, "nhours": 3600, "ndays": DAY}
CHOICES = {
    "STOP_OPTION": SECONDS_PER_OPTION,
    "REST_OPTION": [*SECONDS_PER_OPTION, "nmonths", "never"],
    "RUN_TYPE": ["startup", "hybrid", "branch"],
}
REALMS = ("ATM", "LND", "ICE", "OCN", "GLC")
SCRIPTS = ("case.setup", "case.submit", ".case.run", "preview_namelists", "preview_run")
SCRIPTS += ("xmlchange", "xmlquery")
FORCING = ("efolda", "efolds", "efoldf", "sigmab", "t00", "delta_t_y", "delta_theta_z")
ATMOSPHERE_DEFAULTS = {"nhtfrq": "0,-6", "fincl2": "'U:I','V:I','T:I'", "pertlim": "1.0D-5"}
HISTORY_NAMES = ("nhtfrq", "mfilt", "ndens", "empty_htapes", *(f"fincl{n}" for n in range(1, 16)))
ATMOSPHERE_NAMES = {*HISTORY_NAMES, "inithist", "ncdata", "pertlim", "dtime"}
ATMOSPHERE_NAMES |= {"analytic_ic_type", "zmconv_ke", "zmconv_ke_lnd", "zmconv_num_cin"}
LAND_NAMES = {f"hist_{name}" for name in (*HISTORY_NAMES, "dov2xy")}
LAND_NAMES |= {"paramfile", "baseflow_scalar"}
LITERAL_PATTERN = r"[-+]?(\d+\.?\d*|\.\d+)([ed][-+]?\d+)?|\.true\.|\.false\.|'[^']*'"


def make_case(directory, version, core=None, ranks=1, is_exposed=True, **xml_changes):
    """Create `directory`/base for `version` 2.1, 3 or e3sm, and return its path.

    Its atmosphere is the executable `core`, or synthetic if None. The case has a batch system,
    and run settings that a member must not inherit.
    """
    case, atmosphere = directory / "base", "eam" if version == "e3sm" else "cam"
    for name in ("base/SourceMods/src.cam", "base/CaseDocs", "bld", "run", "cime/scripts"):
        (directory / name).mkdir(parents=True)
    executable = directory / "bld" / ("e3sm.exe" if version == "e3sm" else "cesm.exe")
    write_script(executable, "cime_model", "-P")
    for script in [*(case / name for name in SCRIPTS), directory / "cime/scripts/create_clone"]:
        write_script(script, "cime", "-S")
    xml = {
        **{
            "VERSION": version,
            "IS_EXPOSED": is_exposed,
            "IS_SET_UP": True,
            "CORE": str(core or ""),
        },
        **{"CASE": "base", "CIMEROOT": f"{directory}/cime", "EXEROOT": f"{directory}/bld"},
        **{"RUNDIR": f"{directory}/run", "DIN_LOC_ROOT": f"{directory}/inputdata"},
        **{"COMP_CLASSES": ",".join(("CPL", *REALMS)), "BUILD_COMPLETE": "TRUE"},
        **{f"COMP_{realm}": f"s{realm.lower()}" for realm in REALMS},
        **{f"{realm}_NCPL": DAY // STEP for realm in REALMS},
        **{"GLC_NCPL": 1, "NCPL_BASE_PERIOD": "day", "CALENDAR": "NO_LEAP"},
        **{"COMP_ATM": atmosphere, "COMP_INTERFACE": "nuopc" if version == "3" else "mct"},
        **{"TOTALPES": ranks, "NTHRDS": 1, "NINST": "['ATM:1', 'LND:1']"},
        **{
            "BATCH_SYSTEM": "slurm",
            "MPI_RUN_COMMAND": "UNSET",
            "MACHINE_LAUNCHER": "mpiexec -n {}",
        },
        **{"STOP_OPTION": "ndays", "STOP_N": 5, "REST_OPTION": "ndays", "REST_N": 5},
        **{"CONTINUE_RUN": "TRUE", "RESUBMIT": 3, "DOUT_S": "TRUE"},
        **{"RUN_TYPE": "startup", "RUN_STARTDATE": "0001-01-01", "START_TOD": 0},
        **{"RUN_REFCASE": "case.std", "RUN_REFDATE": "0001-01-01", "RUN_REFTOD": "00000"},
        **{"GET_REFCASE": "FALSE", "RUN_REFDIR": "cesm2_init", "CAM_NAMELIST_OPTS": ""},
        **{"CHECK_TIMING": "TRUE", "SAVE_TIMING": "FALSE", "CCSM_CO2_PPMV": 0.0, "CPL_COUNT": 1},
        **({"DRV_RESTART_POINTER": "rpointer.cpl"} if version == "3" else {}),
        **xml_changes,
    }
    (case / "env_run.xml").write_text(json.dumps(xml))
    for realm in REALMS:
        if (component := xml[f"COMP_{realm}"]) != f"s{realm.lower()}":
            (case / f"user_nl_{component}").touch()
    (case / f"user_nl_{xml['COMP_ATM']}").write_text("&camexp\n! note\nnhtfrq = -24 ! no newline")
    write_namelist(case / "CaseDocs/atm_in", ATMOSPHERE_DEFAULTS)
    write_namelist(case / "CaseDocs/lnd_in", get_land_defaults(xml))
    append_status(case, "case.run success")
    return case


def write_script(path, module, python_option):
    imports = f"import sys; sys.path.append({str(Path(__file__).parent)!r}); import {module}"
    path.write_text(f"#!{sys.executable} {python_option}\n{imports}; {module}.main()\n")
    path.chmod(0o755)


def get_land_defaults(xml):
    return {"paramfile": f"'{xml['DIN_LOC_ROOT']}/clm5_params.nc'", "hist_nhtfrq": "0"}


def append_status(case, entry):
    with (case / "CaseStatus").open("a") as status:
        status.write(f"{time.strftime('%Y-%m-%d %H:%M:%S')}: {entry} \n {'-' * 51}\n")


def expect(condition, message):
    if not condition:
        sys.exit(f"ERROR: {message}")


def write_namelist(file, values):
    """Write `values` sorted by name, so that x(1) follows x, as build-namelist does."""
    groups = {}
    for name, value in sorted(values.items()):
        group = "analytic_ic_nl" if name == "analytic_ic_type" else "inparm"
        groups[group] = f"{groups.get(group, '')} {name}\t\t= {value}\n"
    file.write_text("".join(f"&{group}\n{lines}/\n" for group, lines in groups.items()))


def parse_assignments(text):
    """Return the assignments of a user_nl or namelist `text`. The last duplicate wins."""
    values = {}
    for line in text.splitlines():
        while line.startswith("#"):
            time.sleep(1)
        name, equals, value = line.partition("!")[0].partition("=")
        if equals:
            values[name.strip().lower()] = value.strip()
    return values


class Case:
    def __init__(self, path):
        self.path = Path(path)
        self.xml = json.loads((self.path / "env_run.xml").read_text())
        self.is_cesm3 = self.xml["VERSION"] == "3"
        self.run_directory = Path(self.xml["RUNDIR"])
        in_venv = Path(shutil.which("python3") or "/").parents[1].joinpath("pyvenv.cfg").exists()
        expect(self.is_cesm3 or not in_venv, "ModuleNotFoundError: No module named 'imp'")

    def save_xml(self, **changes):
        (self.path / "env_run.xml").write_text(json.dumps(self.xml | changes))

    def record_call(self, name):
        """Append a line to bld/`name`, so that tests can count the expensive calls."""
        with (Path(self.xml["EXEROOT"]) / name).open("a") as file:
            print(self.path, file=file)

    def xmlquery(self, *arguments):
        names = list(self.xml) if "--listall" in arguments else arguments[-1].split(",")
        expect(set(names) <= self.xml.keys(), "No results found for variable")
        print(*(f"\nResults in group any\n\t{name}: {self.xml[name]}" for name in names))

    def xmlchange(self, changes):
        for name, value in (change.split("=", 1) for change in changes.split(",")):
            expect(name in self.xml, f"No variable {name} found in case")
            expect(value in CHOICES.get(name, [value]), f"Did not find {value} in valid values")
            self.xml[name] = int(float(value)) if type(self.xml[name]) is int else value
        self.save_xml()

    def case_setup(self, *arguments):
        self.xml |= {"BUILD_COMPLETE": "FALSE"} if "--reset" in arguments else {}
        self.save_xml(IS_SET_UP=True)

    def create_clone(self, clone):
        expect(not clone.exists(), "New caseroot directory already exists")
        expect(not set(clone.name) & set("+*?<>/{}[\\]~`@:"), "New case name invalid")
        (self.path / "replay.sh").touch()
        shutil.copytree(self.path, clone, ignore=shutil.ignore_patterns("SourceMods", "CaseStatus"))
        (clone / "SourceMods").symlink_to(self.path / "SourceMods")
        append_status(clone, "create_clone success")
        Case(clone).save_xml(CASE=clone.name, BUILD_COMPLETE="TRUE", IS_SET_UP=not self.is_cesm3)
        self.record_call("clones")

    def preview_run(self):
        print(f"  total tasks: {self.xml['TOTALPES']}\n  thread count: {self.xml['NTHRDS']}")

    def preview_namelists(self):
        self.record_call("previews")
        if (atmosphere := self.xml["COMP_ATM"]) in ("cam", "eam"):
            names = ATMOSPHERE_NAMES.copy()
            names |= {f"held_suarez_{name}" for name in FORCING if self.xml["IS_EXPOSED"]}
            values = ATMOSPHERE_DEFAULTS | self.read_user_namelist(atmosphere, names)
            values |= parse_assignments(self.xml["CAM_NAMELIST_OPTS"])
            values.pop("dtime", None)
            if "zmconv_ke" in values:  # a default that is derived from another variable
                values.setdefault("zmconv_ke_lnd", values["zmconv_ke"])
            write_namelist(self.run_directory / "atm_in", values)
        if self.xml["COMP_LND"] == "clm":
            values = get_land_defaults(self.xml) | self.read_user_namelist("clm", LAND_NAMES)
            write_namelist(self.run_directory / "lnd_in", values)
        if self.xml["COMP_OCN"] == "mom":
            self.write_mom_override()
        if self.xml["COMP_ICE"] == "mpassi" and self.xml["RUN_TYPE"] != "startup":
            name = "{RUN_REFCASE}.mpassi.rst.{RUN_REFDATE}_{RUN_REFTOD}.nc".format(**self.xml)
            expect((self.run_directory / name).exists(), f"missing specified restart file {name}")
        self.write_driver_input()

    def read_user_namelist(self, component, names):
        values = parse_assignments((self.path / f"user_nl_{component}").read_text())
        for name, text in values.items():
            expect(name.partition("(")[0] in names, f"variable name {name} not found")
            pattern = r"\d+" if name == "zmconv_num_cin" else LITERAL_PATTERN
            is_valid = all(re.fullmatch(pattern, part.strip(), re.I) for part in text.split(","))
            expect(is_valid, f"invalid value {text} for {name}")
        return values

    def write_mom_override(self):
        block, names, lines = "", set(), []
        for line in (self.path / "user_nl_mom").read_text().splitlines():
            line = line.partition("!")[0].strip()
            if "=" in line:
                name = block + line.partition("=")[0].strip()
                expect(name not in names, f"{name} listed more than once in user_nl_mom")
                names.add(name)
            elif line:
                block = line if line.endswith("%") else ""
            lines.append(f"#override {line}" if "=" in line else line)
        (self.run_directory / "MOM_override").write_text("\n".join(lines))

    def write_driver_input(self):
        values = {"start_ymd": int(self.xml["RUN_STARTDATE"].replace("-", ""))}
        values |= {"start_tod": self.xml["START_TOD"], "stop_n": self.xml["STOP_N"]}
        values["logfile"] = f"cpl.log.{os.getpid()}"
        (self.run_directory / "driver.json").write_text(json.dumps(self.xml))
        if self.is_cesm3:
            lines = "".join(f"     {name} = {value}\n" for name, value in values.items())
            (self.run_directory / "nuopc.runconfig").write_text(f"CLOCK_attributes::\n{lines}::\n")
        else:
            write_namelist(self.run_directory / "drv_in", values)

    def case_submit(self, *arguments):
        is_locked = self.xml["VERSION"] == "2.1" and self.xml["BATCH_SYSTEM"] != "none"
        if "--no-batch" in arguments:
            expect(not is_locked, "Batch configuration has changed, please run case.setup --reset")
            self.preview_namelists()
            self.case_run(*arguments)
            expect(self.is_cesm3, "No result from jobs [('case.run', None)]")

    def launch_model(self):
        """Run the executable in the case's environment, and return the error if it fails."""
        launcher = self.xml["MPI_RUN_COMMAND"]
        if launcher == "UNSET":
            launcher = self.xml["MACHINE_LAUNCHER"].format(self.xml["TOTALPES"])
        name = "e3sm" if self.xml["VERSION"] == "e3sm" else "cesm"
        exeroot = "${EXEROOT}" if self.xml["VERSION"] == "2.1" else self.xml["EXEROOT"]
        command = f"{launcher} {exeroot}/{name}.exe >> {name}.log.{os.getpid()} 2>&1"
        environment = os.environ | {"MOCK_CIME_MODULES": "loaded"}
        status = subprocess.call(command, shell=True, cwd=self.run_directory, env=environment)
        return status and f"RUN FAIL: Command '{command}' failed"

    def case_run(self, *arguments):
        expect(self.xml["IS_SET_UP"], "Do not know about batch job case.run")
        expect(self.xml["BUILD_COMPLETE"] == "TRUE", "BUILD_COMPLETE is not true")
        append_status(self.path, "case.run starting")
        if "--skip-preview-namelist" in arguments:
            self.write_driver_input()
        else:
            self.preview_namelists()
        error = self.launch_model()
        append_status(self.path, "model execution success")
        append_status(self.path, f"case.run error\nERROR: {error}" if error else "case.run success")
        if error:
            expect(self.is_cesm3, error)
            return
        for log in self.run_directory.glob("*.log.*[0-9]"):
            Path(f"{log}.gz").write_bytes(gzip.compress(log.read_bytes()))
            log.unlink()
        for file in self.run_directory.glob("*.h[0-9]*") if self.xml["DOUT_S"] == "TRUE" else ():
            shutil.move(file, self.path)
        expect(self.xml["RESUBMIT"] == 0, "the case was resubmitted")


def main():
    script, *arguments = sys.argv
    if script.endswith("create_clone"):
        source, clone = (Path(arguments[arguments.index(key) + 1]) for key in ("--clone", "--case"))
        expect("--keepexe" in arguments, "the clone would have to be built")
        Case(source).create_clone(clone)
    else:
        getattr(Case(Path.cwd()), Path(script).name.strip(".").replace(".", "_"))(*arguments)
