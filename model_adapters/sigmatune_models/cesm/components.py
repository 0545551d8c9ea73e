"""File naming and history conventions of the CESM and E3SM components."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Component:
    name: str
    """As in COMP_ATM and user_nl_NAME."""
    realm: str
    """CIME's component class, as in ATM_NCPL."""
    label: str
    """As in CASE.LABEL.r.DATE.nc."""
    input_patterns: tuple[str, ...]
    """The generated files that hold the settings of user_nl_NAME."""
    default_stream: str | None = None
    """As in CASE.LABEL.STREAM.DATE.nc, or None if its history cannot be observed."""
    history_prefix: str | None = None
    """The prefix of its fincl1 and nhtfrq, or None if the case's own history is used."""


COMPONENTS = frozendict(
    (component.name, component)
    for component in (
        Component("cam", "ATM", "cam", ("atm_in", "drv_flds_in"), "h0", ""),
        Component("eam", "ATM", "eam", ("atm_in", "drv_flds_in"), "h0", ""),
        Component("clm", "LND", "clm2", ("lnd_in", "drv_flds_in"), "h0", "hist_"),
        Component("elm", "LND", "elm", ("lnd_in", "drv_flds_in"), "h0", "hist_"),
        Component("pop", "OCN", "pop", ("pop_in", "pop2_in"), "h"),
        Component("mom", "OCN", "mom6", ("MOM_override",), "h.native"),
        Component("mpaso", "OCN", "mpaso", ("mpaso_in",)),
        Component("cice", "ICE", "cice", ("ice_in",), "h"),
        Component("mpassi", "ICE", "mpassi", ("mpassi_in",)),
    )
)
"""The prognostic components, in the order in which one becomes a case's default."""

DRIVER_INPUT_PATTERNS = ("drv_in", "nuopc.runconfig")
"""The settings of the MCT and NUOPC drivers."""
_OTHER_INPUT_PATTERNS = frozendict(
    cpl=DRIVER_INPUT_PATTERNS, rtm=("rof_in",), ww=("wav_in",), ww3=("wav_in", "ww3_shel.nml")
)


def get_input_patterns(name: str) -> tuple[str, ...]:
    """Return the glob patterns of the files that are generated from user_nl_`name`."""
    if name in COMPONENTS:
        return COMPONENTS[name].input_patterns
    return _OTHER_INPUT_PATTERNS.get(name, (f"{name}_in", f"{name}*.config"))
