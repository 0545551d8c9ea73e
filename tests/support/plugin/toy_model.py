"""A third party's adapter, for a shell script that takes a set time and can be made to misbehave.

Its outputs are linear in the parameters, plus noise drawn from the run's seed.
"""

import signal
from pathlib import Path

import numpy as np

from sigmatune.model import Command, ExternalModel, Failure, Result, Settings
from sigmatune.observations.vectors import Series

SCRIPT = """
control=$1 tick=$2 ticks=$3 pause=$4
place=${PWD##*/members/} && place=${place%/run}
member=${place%/*} attempt=${place##*/}
if [ "${OMPI_COMM_WORLD_RANK:-${PMIX_RANK:-0}}" != 0 ]; then exec sleep "$pause"; fi
echo "$member" >>"$control/started"
if [ -e "$control/hook" ]; then . "$control/hook"; fi
while [ "$tick" -lt "$ticks" ]; do
    sleep "$pause"
    tick=$((tick + 1))
    echo "$tick" >restart.part && mv restart.part restart
done
# A run that ends just as it is stopped is continued, with nothing left to do.
[ "$2" = "$ticks" ] || echo "$member" >>"$control/finished"
"""
RESPONSE = np.array([[1, 0.5, -1, 0], [0, 2, 1, 1]])


class ToySettings(Settings):
    control: str
    """A folder for the lists of members started and finished, and for the `hook` script."""
    long_ticks: int = 1
    pause: float = 0.01
    ranks: int = 1


class Toy(ExternalModel):
    settings_type = ToySettings
    fallbacks = ("more care",)
    step = 1.0
    parameter_names = ("a", "b")
    variables = ("y",)

    def rank_counts(self, cores):
        return [self.settings.ranks]

    def seconds(self, run, ranks):
        return self.settings.long_ticks * self.settings.pause

    def prepare(self, segment):
        ticks = self.settings.long_ticks if segment.run.discard is not None else 1
        first = round(self.progress(segment.resume)) if segment.resume else 0
        words = [self.settings.control, first, ticks, self.settings.pause]
        argv = ["/bin/sh", "-c", SCRIPT, "toy", *map(str, words)]
        return Command(argv, {"FALLBACK": str(segment.fallback)}, signal.SIGTERM)

    def diagnose(self, folder, status, log):
        return (
            Failure("unstable", "it blew up")
            if status == 3
            else super().diagnose(folder, status, log)
        )

    def progress(self, folder):
        restart = folder / "restart"
        return int(restart.read_text()) if restart.exists() else 0

    def collect(self, run, folders):
        if Path(self.settings.control, "unreadable").exists():
            raise ValueError("the reader is broken")
        values = np.array([run.parameters[name] for name in self.parameter_names]) @ RESPONSE
        noise = 0 if run.discard is None else 0.02 * np.sqrt(run.windows)
        values = np.random.default_rng(run.seed).normal(values, noise, (run.windows, 4))
        states = [folders[-1] / "restart"] * run.windows * run.keep_states
        return Result({"y": Series(values, {"k": [0.0, 1.0, 2.0, 3.0]})}, states)
