"""SourceMods that make namelist variables of CAM's Held-Suarez constants."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from sigmatune.model import InputError
from sigmatune_models.cesm.cime import Case

VARIABLES = {
    "efolda": (40, "Thermal relaxation time aloft, 1/ka (days)."),
    "efolds": (4, "Thermal relaxation time at the surface, 1/ks (days)."),
    "efoldf": (1, "Surface friction time, 1/kf (days)."),
    "sigmab": (0.7, "Top of the boundary layer."),
    "t00": (200, "Minimum equilibrium temperature (K)."),
    "delta_T_y": (60, "Equator-to-pole difference of the equilibrium temperature (K)."),
    "delta_theta_z": (10, "Static stability of the equilibrium temperature (K)."),
}
_LITERAL_PATTERNS = {
    "delta_T_y": r"\b60\._\w+(?= *\* *sinsq)",
    "delta_theta_z": r"\b10\._\w+(?=\*cossq)",
}
_CONSTANT_PATTERN = re.compile(
    r"^ *real\((\w+)\), *parameter *:: *(\w+) *= *([^!\n]*?) *(?:!.*)?\n", re.M
)
_FORCING_FILE_PATTERNS = (
    "src/atmos_phys/**/held_suarez_1994.F90",
    "src/physics/simple/held_suarez.F90",
)
_NAMELIST_GROUP = "held_suarez_nl"

_READER_TEMPLATE = """
  subroutine held_suarez_readnl(path)
    use cam_abortutils, only: endrun
    use namelist_utils, only: find_group_name
    use spmd_utils, only: masterproc, masterprocid, mpicom, mpi_real8
    character(len=*), intent(in) :: path
    integer :: unit, status
{declarations}
{groups}

{defaults}
    if (masterproc) then
      open (newunit=unit, file=trim(path), status='old', action='read')
      call find_group_name(unit, 'held_suarez_nl', status=status)
      if (status == 0) then
        read (unit, held_suarez_nl, iostat=status)
        if (status /= 0) call endrun('held_suarez_readnl: cannot read held_suarez_nl')
      end if
      close (unit)
    end if
{broadcasts}
{assignments}
  end subroutine held_suarez_readnl
"""
_DEFINITION_TEMPLATE = """<entry id="held_suarez_{name}" type="real" category="held_suarez"
       group="held_suarez_nl" valid_values="" >
{description}
Default: {default}
</entry>

"""


def write_source_mods(path: Path) -> list[Path]:
    """Write edited copies of CAM's files to the SourceMods of the case `path`, and return them."""
    if not (path / "xmlquery").exists():
        raise InputError(f"{path} is not a case: it has no xmlquery.")
    case = Case(path.absolute(), os.environ)
    cam_root = Path(*case.query_xml("COMP_ROOT_DIR_ATM").values())
    forcing = next(
        (file for pattern in _FORCING_FILE_PATTERNS for file in cam_root.glob(pattern)), None
    )
    if not forcing:
        raise InputError(
            f"{cam_root} has no Held-Suarez forcing at {' or '.join(_FORCING_FILE_PATTERNS)}."
        )
    edits = {
        forcing: _add_variables,
        cam_root / "src/control/runtime_opts.F90": lambda text: _add_reader_call(
            text, forcing.stem
        ),
        cam_root / "bld/namelist_files/namelist_definition.xml": _add_definitions,
    }
    texts = {}
    for source, edit in edits.items():
        copy = path / "SourceMods/src.cam" / source.name
        source = copy if copy.exists() else source  # preserves the user's own changes
        text = source.read_text(encoding="latin-1")
        try:
            texts[copy] = (
                text if re.search(f"{_NAMELIST_GROUP}|held_suarez_readnl", text) else edit(text)
            )
        except LookupError as missing:
            raise InputError(f"{source} is not as expected: it has no {missing}.") from None
    for copy, text in texts.items():
        copy.unlink(missing_ok=True)  # it may be a link into the source tree
        copy.write_text(text, encoding="latin-1")
    return list(texts)


def _add_variables(text: str) -> str:
    """Turn the constants in the forcing module `text` into variables, and add their reader."""
    constants = _CONSTANT_PATTERN.findall(text)
    formulas = {name: formula for _, name, formula in constants}
    if missing_names := VARIABLES.keys() - _LITERAL_PATTERNS.keys() - formulas.keys():
        raise LookupError(f"constant {min(missing_names)}")
    real_type = f"real({constants[0][0]})"
    for name, pattern in _LITERAL_PATTERNS.items():
        text, formulas[name] = (
            _replace_matches(pattern, name, text, 2),
            re.findall(pattern, text)[0],
        )

    def format_lines(line: str, names: Sequence[str] = (*VARIABLES,)) -> str:
        return "\n".join("    " + line.format(name=name, formula=formulas[name]) for name in names)

    derived = [name for name in formulas if name not in VARIABLES]
    reader = _READER_TEMPLATE.format(
        declarations=format_lines(real_type + " :: held_suarez_{name}"),
        groups=format_lines("namelist /held_suarez_nl/ held_suarez_{name}"),
        defaults=format_lines("held_suarez_{name} = {formula}"),
        broadcasts=format_lines(
            "call mpi_bcast(held_suarez_{name}, 1, mpi_real8, masterprocid, mpicom, status)"
        ),
        assignments=format_lines("{name} = held_suarez_{name}")
        + f"\n{format_lines('{name} = {formula}', derived)}",
    )
    declarations = f"  public :: held_suarez_readnl\n  {real_type} :: {', '.join(formulas)}\n"
    return _replace_matches(
        r"^contains\n", f"{declarations}contains\n{reader}", _CONSTANT_PATTERN.sub("", text), 1
    )


def _add_reader_call(text: str, module: str) -> str:
    """Make runtime_opts.F90, given as `text`, call the namelist reader in `module`."""
    use = rf"\g<0>\n   use {module}, only: held_suarez_readnl"
    text = _replace_matches(r"^ *use dyn_comp, *only: dyn_readnl.*", use, text, 1)
    call = r"\g<0>\n   call held_suarez_readnl(nlfilename)"
    return _replace_matches(r"^ *call dyn_readnl\(.*", call, text, 1)


def _add_definitions(text: str) -> str:
    """Add VARIABLES to namelist_definition.xml, given as `text`."""
    entries = "".join(
        _DEFINITION_TEMPLATE.format(name=name.lower(), description=description, default=default)
        for name, (default, description) in VARIABLES.items()
    )
    return _replace_matches("</namelist_definition>", rf"{entries}\g<0>", text, 1)


def _replace_matches(pattern: str, replacement: str, text: str, expected_count: int) -> str:
    """Substitute the `expected_count` matches of `pattern` in `text`, or raise LookupError."""
    text, count = re.subn(pattern, replacement, text, flags=re.M)
    if count != expected_count:
        raise LookupError(f"match for {pattern} ({expected_count} expected, {count} found)")
    return text
