"""A mock of the CESM executable: its clock, history files, restarts and start-up checks.

The atmosphere is the bundled core, or else a synthetic one whose output shows its inputs:

    T    = initial state + zmconv_ke_lnd + zmconv_num_cin + CCSM_CO2_PPMV
    DATE = YYYYMMDD in the middle of a mean, or at a snapshot; MONTH is its month
    GPP  = the sum of medlynslope in the land's paramfile
    TEMP = KD + KPP%N_SMOOTH of MOM_override

MOCK_CIME_KILL_AFTER=TIMESTAMP kills it shortly after that restart. MOCK_CIME_PAUSE=SECONDS
delays each interval between restarts.
"""

import json
import os
import re
import shutil
import subprocess
import time
from datetime import timedelta
from pathlib import Path

import cftime
import netCDF4
from cime import DAY, SECONDS_PER_OPTION, STEP, expect, parse_assignments

CALENDARS = {"NO_LEAP": "noleap", "GREGORIAN": "proleptic_gregorian"}
LABELS = {"clm": "clm2", "mom": "mom6"}


def main():
    """Run the model in the working directory. Other ranks than the first have no work."""
    expect("MOCK_CIME_MODULES" in os.environ, "error while loading shared libraries")
    if os.environ.get("OMPI_COMM_WORLD_RANK", os.environ.get("SLURM_PROCID", "0")) == "0":
        Model(Path.cwd()).run()


def format_timestamp(date):
    return f"{date.year:04}-{date.month:02}-{date.day:02}-{date.hour * 3600 + date.minute * 60:05}"


def add_months(date, count):
    year, month = divmod(12 * date.year + date.month - 1 + count, 12)
    return date.replace(year=year, month=month + 1)


def read_namelist(file):
    """Return the lists of unquoted values in `file`, with x(1) applied to x."""
    values = {}
    for name, text in parse_assignments(file.read_text() if file.exists() else "").items():
        items = [item.strip("' ") for item in text.split(",")]
        values[name.removesuffix("(1)")] = [item for item in items if item]
    return values


class Model:
    def __init__(self, directory):
        self.directory, self.xml = directory, json.loads((directory / "driver.json").read_text())
        self.is_cesm3 = self.xml["VERSION"] == "3"
        self.atmosphere = self.xml["COMP_ATM"]
        self.namelist = read_namelist(self.directory / "atm_in")
        self.land_namelist = read_namelist(self.directory / "lnd_in")
        self.open_files, self.core_start, self.core_offset = {}, {}, 0
        self.origin = self.date = self.parse_timestamp(
            f"{self.xml['RUN_STARTDATE']}-{self.xml['START_TOD']}"
        )
        if self.xml["CONTINUE_RUN"] == "TRUE" or self.xml["RUN_TYPE"] == "branch":
            self.read_restart()
        else:
            self.read_initial_state()

    def parse_timestamp(self, timestamp):
        year, month, day, second = map(int, timestamp.split("-"))
        date = cftime.datetime(year, month, day, calendar=CALENDARS[self.xml["CALENDAR"]])
        return date + timedelta(seconds=second)

    def get_number(self, name):
        return float(self.namelist.get(name, ["0"])[0].lower().replace("d", "e"))

    def get_step(self, date):
        return round((date - self.origin).total_seconds() / STEP)

    def get_path(self, component, kind, date_text, case_name=None):
        label = LABELS.get(component, component)
        return self.directory / f"{case_name or self.xml['CASE']}.{label}.{kind}.{date_text}.nc"

    def list_components(self):
        names = {realm: self.xml[f"COMP_{realm.upper()}"] for realm in ("atm", "lnd", "ice", "ocn")}
        return [name for realm, name in names.items() if name not in (f"s{realm}", f"d{realm}")]

    def read_initial_state(self):
        self.state = 250
        if "analytic_ic_type" in self.namelist:  # the state in ncdata is then ignored
            expect(self.namelist["analytic_ic_type"] != ["none"], "analytic_ic_type must be set")
        elif "ncdata" in self.namelist:
            self.core_start = {"ncdata": self.namelist["ncdata"][0]}
            with netCDF4.Dataset(self.directory / self.core_start["ncdata"]) as dataset:
                self.state = float(dataset["T"][...].mean())
        self.state *= 1 + self.get_number("pertlim")

    def read_restart(self):
        pointer = self.directory / self.xml.get("DRV_RESTART_POINTER", "rpointer.drv")
        coupler_file = self.directory / pointer.read_text().strip()
        case_name, _, timestamp = coupler_file.stem.partition(".cpl.r.")
        saved = json.loads(coupler_file.read_text())
        self.origin, self.date = map(self.parse_timestamp, (saved["origin"], timestamp))
        self.state = 0
        for component in self.list_components():
            file = self.get_path(component, "r", timestamp, case_name)
            if component == "mpassi":
                pointed = (self.directory / "rpointer.ice").read_text().strip()
                expect(pointed == self.format_mpas_time(), f"rpointer.ice has {pointed}")
                file = self.get_mpas_path(case_name)
            expect(file.exists(), f"cannot open {file.name}")
            if component == self.atmosphere and not self.xml["CORE"]:
                with netCDF4.Dataset(file) as dataset:
                    self.state = float(dataset["T"][...].mean())
        state_file = self.get_path(self.atmosphere, "r", timestamp, case_name).name
        if self.xml["CONTINUE_RUN"] == "TRUE":
            self.namelist |= saved["history"]
            self.core_start, self.core_offset = {"restart_file": state_file}, saved["core_offset"]
            for name in saved["open_files"]:
                expect((self.directory / name).exists(), f"GETFIL: FAILED to get {name}")
        else:
            reference = f"{self.xml['RUN_REFDATE']}-{self.xml['RUN_REFTOD']}"
            expect(reference == timestamp, f"the pointer is not at {reference}")
            self.core_start, self.core_offset = {"state_file": state_file}, self.get_step(self.date)

    def run(self):
        length = self.xml["STOP_N"] * SECONDS_PER_OPTION[self.xml["STOP_OPTION"]]
        self.has_ice_sheet = self.xml["COMP_GLC"] == "cism"
        expect(not (self.is_cesm3 and self.has_ice_sheet and length % DAY), "see GLC_NCPL")
        end = self.date + timedelta(seconds=length)
        while self.date < end:
            restart_date, start = self.get_restart_date(), self.date
            self.date = min(end, restart_date or end)
            with (self.directory / f"atm.log.{os.getpid()}").open("a") as log:
                print("NSTEP", file=log)
            time.sleep(float(os.environ.get("MOCK_CIME_PAUSE", 0)))
            self.open_files = {}
            self.advance(start)
            if format_timestamp(start) == os.environ.get("MOCK_CIME_KILL_AFTER"):
                self.write_restart(is_interrupted=True)
            if self.date == restart_date:
                self.write_restart()

    def get_restart_date(self):
        option, count = self.xml["REST_OPTION"], self.xml["REST_N"]
        if option in SECONDS_PER_OPTION:
            return self.date + timedelta(seconds=count * SECONDS_PER_OPTION[option])
        return add_months(self.date, count) if option == "nmonths" else None

    def advance(self, start):
        """Integrate from `start` to the current date, and write the history that is due."""
        if self.xml["CORE"]:
            self.run_core()
            return
        temperature = self.state + float(self.xml["CCSM_CO2_PPMV"])
        temperature += self.get_number("zmconv_ke_lnd") + self.get_number("zmconv_num_cin")
        for component in self.list_components():
            if component == self.atmosphere:
                self.write_history(component, start, {"T": temperature}, self.namelist)
            elif component == "clm":
                with netCDF4.Dataset(self.land_namelist["paramfile"][0]) as dataset:
                    values = {"GPP": dataset["medlynslope"][:].sum()}
                settings = {k.removeprefix("hist_"): v for k, v in self.land_namelist.items()}
                self.write_history(component, start, values, settings)
            elif component == "mom":
                text = (self.directory / "MOM_override").read_text()
                numbers = re.findall(r"(?:KD|(?<=KPP%\n)#override N_SMOOTH) = (\S+)", text)
                settings = {"nhtfrq": ["0"], "fincl1": ["TEMP:A"]}
                self.write_history("mom", start, {"TEMP": sum(map(float, numbers))}, settings)

    def list_history_intervals(self, start, step_count):
        """Return the history intervals that end after `start`. A `step_count` of 0 is monthly."""
        if step_count:
            first = (self.get_step(start) // step_count + 1) * step_count
            steps = range(first - step_count, self.get_step(self.date) + 1, step_count)
            dates = [self.origin + timedelta(seconds=step * STEP) for step in steps]
        else:
            dates = [start.replace(day=1, hour=0, minute=0)]
            while (following := add_months(dates[-1], 1)) <= self.date:
                dates.append(following)
        return list(zip(dates, dates[1:], strict=False))  # noqa: RUF007

    def get_history_path(self, component, is_mean, date_text):
        stream = "h0" + ("a" if is_mean else "i") if self.is_cesm3 else "h0"
        return self.get_path(component, "h.native" if component == "mom" else stream, date_text)

    def write_history(self, component, start, values, settings):
        step_count = int(settings["nhtfrq"][0])
        step_count = -step_count * 3600 // STEP if step_count < 0 else step_count
        fields = dict(entry.split(":") for entry in settings.get("fincl1", ["GPP:A"]))
        is_mean = "A" in fields.values()
        for first, last in self.list_history_intervals(start, step_count):
            date = first + (last - first) / 2 if is_mean else last
            values |= {
                "MONTH": date.month,
                "DATE": int(format_timestamp(date)[:10].replace("-", "")),
            }
            date_text = format_timestamp(last) if step_count else format_timestamp(first)[:7]
            file = self.get_history_path(component, is_mean, date_text)
            with netCDF4.Dataset(file, "w", format="NETCDF3_64BIT_OFFSET") as dataset:
                for name, size in {"time": 1, "nbnd": 2, "lat": 2, "lon": 2}.items():
                    dataset.createDimension(name, size)
                for name, unit, points in [("lat", "north", [-45, 45]), ("lon", "east", [0, 180])]:
                    dataset.createVariable(name, "f8", name)[:] = points
                    dataset[name].units = f"degrees_{unit}"
                dataset.createVariable("time", "f8", "time").bounds = "time_bnds"
                dataset.createVariable("time_bnds", "f8", ("time", "nbnd"))
                for name in fields:
                    dataset.createVariable(name, "f8", ("time", "lat", "lon"))[:] = values.get(
                        name, 0
                    )
                    dataset[name].cell_methods = "time: mean" if is_mean else "time: point"
                self.write_time_axis(dataset, first, last, is_mean)
            if last == self.date:
                self.open_files[component] = file.name

    def write_time_axis(self, dataset, first, last, is_mean):
        time_variable, origin = dataset["time"], self.origin
        time_variable.units = f"days since {format_timestamp(origin)[:10]} {origin.hour:02}:00:00"
        time_variable.calendar = origin.calendar
        dataset.source = "E3SM Atmosphere Model" if self.atmosphere == "eam" else "CAM"
        bounds = [self.get_step(date) * STEP / DAY for date in (first, last)]
        dataset["time_bnds"][0] = bounds
        time_variable[0] = sum(bounds) / 2 if self.is_cesm3 and is_mean else bounds[1]
        if self.is_cesm3 and is_mean:
            dataset.renameVariable("time_bnds", "time_bounds")
            time_variable.bounds = "time_bounds"
        elif self.is_cesm3:
            time_variable.delncattr("bounds")

    def run_core(self):
        """Run the bundled core, whose step 0 is the case's step `core_offset`."""
        step_count = int(self.namelist["nhtfrq"][0])
        fields = dict(entry.split(":") for entry in self.namelist["fincl1"])
        is_mean = "A" in fields.values()
        settings = {
            **{"truncation": 10, "levels": 7, "dtime": STEP},
            **{"pertlim": self.get_number("pertlim"), "fincl": list(fields), **self.core_start},
            **{"stop_step": self.get_step(self.date) - self.core_offset, "final_restart": True},
            **{name: self.get_number(name) for name in self.namelist if "held_suarez" in name},
            "mean_steps" if is_mean else "snapshot_steps": step_count,
        }
        lines = "".join(f"{name} = {repr(value).strip('[]')}\n" for name, value in settings.items())
        (self.directory / "atm_in").write_text(f"&held_suarez_nl\n{lines}/\n")
        expect(subprocess.call(self.xml["CORE"]) == 0, "the core failed")
        for file in sorted(self.directory.glob("h[01].*.nc")):
            step = int(file.name.split(".")[1]) + self.core_offset
            first, last = (
                self.origin + timedelta(seconds=n * STEP) for n in (step - step_count, step)
            )
            with netCDF4.Dataset(file, "a") as dataset:
                self.write_time_axis(dataset, first, last, is_mean)
            if not self.is_cesm3 and step == step_count:  # CESM2 also writes a snapshot at step 0
                copy = self.get_history_path(self.atmosphere, is_mean, format_timestamp(first))
                with netCDF4.Dataset(shutil.copy(file, copy), "a") as dataset:
                    dataset["time"][0], dataset["time_bnds"][0], dataset["T"][:] = 0, [0, 0], 999
            path = self.get_history_path(self.atmosphere, is_mean, format_timestamp(last))
            if step % step_count == 0:
                file.rename(path)
                self.open_files = {self.atmosphere: path.name} if last == self.date else {}
            file.unlink(missing_ok=True)

    def format_mpas_time(self):
        return f"{format_timestamp(self.date)[:10]}_{self.date.hour:02}:{self.date.minute:02}:00"

    def get_mpas_path(self, case_name=None):
        timestamp = format_timestamp(self.date)
        return self.get_path("mpassi", "rst", f"{timestamp[:10]}_{timestamp[11:]}", case_name)

    def write_restart(self, is_interrupted=False):
        """Write the set of the current date. If `is_interrupted`, die before it is complete."""
        timestamp = format_timestamp(self.date)
        expect(not self.has_ice_sheet or timestamp.endswith("-00000"), "CISM: not a whole day")
        for component in self.list_components():
            file = self.get_path(component, "r", timestamp)
            if component == "mpassi":
                self.get_mpas_path().touch()
                (self.directory / "rpointer.ice").write_text(f" {self.format_mpas_time()}\n")
            elif self.xml["CORE"] and component == self.atmosphere:
                self.core_start = {
                    "restart_file": (self.directory / "restart.nc").rename(file).name
                }
            else:
                with netCDF4.Dataset(file, "w", format="NETCDF3_64BIT_OFFSET") as dataset:
                    dataset.createDimension("ncol", 4)
                    dataset.createVariable("T", "f8", "ncol")[:] = self.state
        self.get_path(self.atmosphere, "rh0", timestamp).write_text("not history")
        coupler_file = self.get_path("cpl", "r", timestamp)
        pointer = f"rpointer.cpl.{timestamp}" if self.is_cesm3 else "rpointer.drv"
        (self.directory / pointer).write_text(f"{coupler_file.name}\n")
        history = {
            name: self.namelist[name] for name in ("nhtfrq", "fincl1") if name in self.namelist
        }
        saved = {"origin": format_timestamp(self.origin), "core_offset": self.core_offset}
        saved |= {"history": history, "open_files": list(self.open_files.values())}
        coupler_file.write_text("" if is_interrupted else json.dumps(saved))
        time.sleep(0.01)  # one tick of the file system's clock
        if is_interrupted:
            (self.directory / "cesm.log.killed").write_text("SIGTERM")
            os._exit(137)
