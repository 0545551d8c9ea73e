"""A mock of PBS Pro's qsub, qstat, qalter and qdel that runs the jobs on this host.

Its messages, exit codes and job environment were compared with OpenPBS 23.06: a command exits with
the error number modulo 256. Its state is in $MOCK_PBS_HOME, where these files change its behaviour:
`down` stops the server, `disabled` disables the queue, and a job stays queued while its script
contains the text of a file `*.delay`. A job's directory has `unsaved` if a restart of the server
would lose its dependency, and `stranded` once one has.
"""

import json
import os
import pwd
import sys
import time
from contextlib import suppress
from pathlib import Path
lazy import getopt
lazy import shlex
lazy import signal
lazy import subprocess

HOME = Path(os.environ["MOCK_PBS_HOME"])
FIRST_JOB_ID = 101
LISTING_DELAY_SECONDS = 0.7
"""Some sites cache qstat's output, so that it omits new jobs."""
KILL_DELAY_SECONDS = 3
WALLTIME_EXIT_STATUS = -29
RULER = " ".join("-" * width for width in (30, 15, 15, 15, 8, 4, 5, 6, 5, 1, 5))


def print_error(message, error_number):
    """Print `message` to standard error and return the exit status for `error_number`."""
    print(message, file=sys.stderr)
    return error_number % 256


def read_state(job_id):
    """Return the state letter of the job `job_id`, or None if it is unknown."""
    with suppress(FileNotFoundError):
        return (HOME / job_id / "state").read_text()
    return None


def write_state(directory, state):
    """Atomically set the state letter of the job in `directory`."""
    (directory / "state.part").write_text(state)
    (directory / "state.part").replace(directory / "state")


def read_options(directory):
    """Return the qsub options and resources of the job in `directory`."""
    return json.loads((directory / "options").read_text())


def run_qsub(arguments):
    """Queue the script on standard input, with its directives followed by `arguments`."""
    script, directives = sys.stdin.read(), []
    for line in script.splitlines():
        if line.startswith("#PBS "):
            directives += shlex.split(line.removeprefix("#PBS "))
        elif line.strip() and not line.startswith("#"):
            break
    pairs, _ = getopt.getopt([*directives, *arguments], "A:N:S:VW:a:hj:l:m:o:q:r:")
    resources = dict(value.split("=", 1) for flag, value in pairs if flag in ("-l", "-W"))
    options = dict(pairs) | resources
    if options.get("-q", "workq") != "workq":
        return print_error("qsub: Unknown queue", 15018)
    if (HOME / "disabled").exists():
        return print_error("qsub: Queue is not enabled", 15021)
    job_id = FIRST_JOB_ID
    while True:
        with suppress(FileExistsError):
            (directory := HOME / str(job_id)).mkdir()
            break
        job_id += 1
    (directory / "script").write_text(script)
    (directory / "options").write_text(json.dumps(options))
    for parent_id in options.get("depend", "").split(":")[1:]:
        try:  # OpenPBS saves only the first dependant of a job
            (HOME / parent_id / "dependant").touch(exist_ok=False)
        except FileExistsError:
            (directory / "unsaved").touch()
    state = "Q"
    if "-a" in options:
        run_qalter(["-a", options["-a"], directory.name])
        state = "W"
    write_state(directory, "H" if "-h" in options or "depend" in options else state)
    print(f"{job_id}.mock", flush=True)
    if not os.fork():
        os.setsid()
        for descriptor in range(3):
            os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)
        os.chdir("/")
        with suppress(FileNotFoundError):  # the test has removed the cluster
            run_job(directory)
    return 0


def run_qalter(arguments):
    """Set the start time of an unfinished job. `arguments` are -a, the time and its id."""
    _, start_time, job_id = arguments
    if read_state(job_id) == "F":
        return print_error("qalter: Job has finished", 15139)
    seconds = time.mktime(time.strptime(start_time, "%Y%m%d%H%M.%S"))
    (partial := HOME / job_id / "start_time.part").write_text(str(seconds))
    partial.replace(HOME / job_id / "start_time")
    return 0


def is_delayed(directory):
    """Return whether its start time or the test keeps the job in `directory` in the queue."""
    with suppress(FileNotFoundError):
        if time.time() < float((directory / "start_time").read_text()):
            return True
    script = (directory / "script").read_text()
    for file in HOME.glob("*.delay"):
        with suppress(FileNotFoundError):
            if file.read_text() in script:
                return True
    return False


def run_job(directory):
    """Wait until the job in `directory` is eligible, run it, and record its exit status."""
    options, deleted = read_options(directory), directory / "deleted"
    dependencies = options.get("depend", "").split(":")[1:]
    while not deleted.exists() and (
        "-h" in options
        or is_delayed(directory)
        or (directory / "stranded").exists()
        or any(read_state(job_id) != "F" for job_id in dependencies)
    ):
        time.sleep(0.2)
    # A job that is deleted before it starts takes its dependants with it.
    if not deleted.exists() and all((HOME / job_id / "pid").exists() for job_id in dependencies):
        (directory / "exit_status").write_text(str(execute_script(directory, options)))
    write_state(directory, "F")


def execute_script(directory, options):
    """Run the script in `directory` with the resources in `options`; return its exit status."""
    chunk_count, *resources = options["select"].split(":")
    chunk = dict(resource.split("=") for resource in resources)
    (directory / "nodes").write_text("localhost\n" * int(chunk["mpiprocs"]) * int(chunk_count))
    hours, minutes, seconds = map(int, options["walltime"].split(":"))
    deadline = time.monotonic() + 3600 * hours + 60 * minutes + seconds
    variables = {
        "PBS_JOBID": f"{directory.name}.mock",
        "PBS_NODEFILE": str(directory / "nodes"),
        "OMP_NUM_THREADS": chunk.get("ompthreads") or chunk.get("ncpus", "1"),
        "PATH": "/usr/bin:/bin",  # as the login profile sets it, despite -V
    }
    write_state(directory, "R")
    job = subprocess.Popen(["/bin/bash", directory / "script"], env=os.environ | variables)
    (directory / "pid").write_text(str(job.pid))
    while job.poll() is None and not (directory / "deleted").exists():
        if time.monotonic() > deadline:
            break
        time.sleep(0.2)
    write_state(directory, "E")
    (directory / "nodes").unlink()  # OpenPBS removes it while the job's processes still run
    has_timed_out = job.poll() is None and time.monotonic() > deadline
    signal_session(signal.SIGTERM)
    with suppress(subprocess.TimeoutExpired):
        job.wait(KILL_DELAY_SECONDS)
    signal_session(signal.SIGKILL)
    status = job.wait()
    return WALLTIME_EXIT_STATUS if has_timed_out else status if status >= 0 else 256 - status


def signal_session(signal_number):
    """Send `signal_number` to the other processes of this job's session."""
    for path in Path("/proc").glob("[0-9]*"):
        with suppress(ProcessLookupError):
            if os.getsid(pid := int(path.name)) == os.getpid() != pid:
                os.kill(pid, signal_number)


def run_qstat(arguments):
    """Print this user's jobs, or with -f in `arguments` the attributes of one job."""
    with (HOME / "queries").open("a") as queries:
        queries.write(f"{time.time()}\n")
    if "-f" in arguments:
        return print_attributes(arguments[-1].partition(".")[0], "-x" in arguments)
    user = pwd.getpwuid(os.getuid()).pw_name
    assert arguments == ["-w", "-u", user]
    rows = []
    for directory in sorted(HOME.glob("[0-9]*")):
        if (state := read_state(directory.name)) in (None, "F"):
            continue
        if time.time() - (directory / "script").stat().st_mtime > LISTING_DELAY_SECONDS:
            name = read_options(directory)["-N"]
            name = name if len(name) <= 15 else name[:14] + "*"
            job_id = f"{directory.name}.mock"
            rows.append(f"{job_id:30} {user:15} {'workq':15} {name:15} -- 1 1 -- 00:10 {state} --")
    if rows:
        header = "Job ID Username Queue Jobname SessID NDS TSK Memory Time S Time"
        print("", "mock:", f"{'':100}Req'd  Req'd   Elap", header, RULER, *rows, sep="\n")
    return 0


def print_attributes(job_id, includes_history):
    """Print the attributes of `job_id`; a finished job requires `includes_history`."""
    if not (state := read_state(job_id)):
        return print_error(f"qstat: Unknown Job Id {job_id}.mock", 15001)
    if state == "F" and not includes_history:
        advice = "use -x or -H to obtain historical job information"
        return print_error(f"qstat: {job_id}.mock Job has finished, {advice}", 15139)
    print(f"Job Id: {job_id}.mock\n    job_state = {state}")
    with suppress(FileNotFoundError):
        print(f"    Exit_status = {(HOME / job_id / 'exit_status').read_text()}")
    return 0


def run_qdel(arguments):
    """Delete the jobs whose ids are `arguments`."""
    status = 0
    for job_id in (argument.partition(".")[0] for argument in arguments):
        match read_state(job_id):
            case None:
                status = print_error(f"qdel: Unknown Job Id {job_id}.mock", 15001)
            case "F":
                status = print_error(f"qdel: Job has finished {job_id}.mock", 15139)
            case "E":
                status = print_error(f"qdel: Request invalid for state of job {job_id}.mock", 15016)
            case _:
                (HOME / job_id / "deleted").touch()
    return status


if __name__ == "__main__":
    command, *command_arguments = sys.argv[1:]
    if (HOME / "down").exists():
        sys.exit(print_error(f"Connection refused\n{command}: cannot connect to server mock", 255))
    handlers = {"qsub": run_qsub, "qstat": run_qstat, "qalter": run_qalter, "qdel": run_qdel}
    sys.exit(handlers[command](command_arguments))
