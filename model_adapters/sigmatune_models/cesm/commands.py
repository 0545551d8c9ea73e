"""The `sigmatune cesm` commands."""

from pathlib import Path
from typing import Annotated

import typer

lazy from sigmatune_models.cesm.expose import VARIABLES, write_source_mods

app = typer.Typer(help="Prepare a CESM case.", no_args_is_help=True, rich_markup_mode=None)


@app.command(epilog="Example: sigmatune cesm expose-held-suarez ~/cases/FHS94")
def expose_held_suarez(case: Annotated[Path, typer.Argument(help="The case directory.")]) -> None:
    """Add the Held-Suarez forcing parameters to a case's namelist."""
    print(*write_source_mods(case), sep="\n")
    print(f"Now run ./case.build in {case}. Its user_nl_cam then accepts:")
    print(", ".join(f"held_suarez_{name}" for name in VARIABLES))
