"""The site's shell set-up, as lines of a job script and as environment variables."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Mapping
from functools import cache

from sigmatune._support.errors import InputError
from sigmatune.execution.sites import Site

_PRINT_ENVIRONMENT = "import json, os; print(); print(json.dumps(dict(os.environ)))"
_MAX_ERROR_LENGTH = 400


def build_setup_lines(site: Site) -> list[str]:
    """Return bash commands that set up the software of `site` and exit at the first failure."""
    # A login profile may reset PATH. PBS runs one before every job script, even with -V.
    search_path = os.pathsep.join(dict.fromkeys(os.get_exec_path()))
    return [
        "set -e",
        f'export PATH={shlex.quote(search_path)}:"$PATH"',
        *site.setup.splitlines(),
        *(f"module load {module}" for module in site.modules),
        *build_export_lines(site.environment),
    ]


def build_export_lines(variables: Mapping[str, str]) -> list[str]:
    """Return shell commands that export `variables` with their values as literal text."""
    return [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]


def needs_login_shell(site: Site) -> bool:
    """Return whether `site` may use `module`, which only a login shell is sure to define."""
    return bool(site.modules or site.setup)


def build_environment(site: Site) -> Mapping[str, str]:
    """Return the environment variables of builds and models on `site`."""
    if not needs_login_shell(site):
        return {**os.environ, **site.environment}
    return _capture_environment("\n".join(build_setup_lines(site)))


@cache
def _capture_environment(script: str) -> dict[str, str]:
    """Run `script` in a login shell and return the resulting environment variables."""
    print_command = shlex.join([sys.executable, "-I", "-c", _PRINT_ENVIRONMENT])
    shell = subprocess.run(
        ["bash", "-l", "-c", f"{script}\n{print_command}"],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if shell.returncode:
        message = " ".join(shell.stderr.split())[-_MAX_ERROR_LENGTH:]
        raise InputError(
            f"The site's setup or modules failed: {message or f'exit status {shell.returncode}'}"
        )
    return json.loads(shell.stdout.splitlines()[-1])
