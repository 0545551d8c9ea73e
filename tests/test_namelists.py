"""In-place editing of namelists, judged by gfortran's own reader."""

import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sigmatune import InputError
from sigmatune_models.namelist import Namelist

READER_SOURCE = """
program reader
  implicit none
  type tracer
    character(8) :: name = '-', unit = '-'
    logical :: active = .false.
    real(8) :: scale = -1
  end type
  type cell
    integer :: b = -1
  end type
  type(tracer) :: sn_tracer(2)
  type(cell) :: a(3)
  real(8) :: drag = -1, x(5) = -1, grid(3, 2) = -1, z(0:3) = -1
  integer :: level_count = -1, ndays = -1
  complex(8) :: c = 0
  logical :: flag = .false.
  character(40) :: title = '-'
  namelist /physics/ drag, x, grid, z, sn_tracer, a, level_count, ndays, c, flag, title
  read (*, nml=physics)
  write (*, nml=physics)
end program
"""
ASSIGNMENTS = [
    "x(2:4) = 7, 8, 9",
    "x(2) = 7, 8, 9",
    "X( 3 )=1.d0",
    "x = 1, , 3",
    "x = 2*1.5, 2*, 4",
    "x(1:5:2) = 3*2.",
    "z = 1 2 3 4",
    "z(0) = 5",
    "grid(:, 2) = 1, 2, 3",
    "grid(2,1) = 4",
    "a(1:2)%b = 1, 2",
    "a(2)%b = 6",
    "sn_tracer(1) = 'a', 'b', .true., 2.5",
    "sn_tracer(1)%scale = 3.5",
    "c = (1.0, 2.0)",
    "flag = true.",
    "flag = T",
    "title = 'first\nsecond'",
    "title = 'drag = 9 / it''s ! &end'",
    'title = "x(2) = 1"',
    "level_count = 5",
    "DRAG=1e-3",
    "drag = ,",
]
ELEMENTS = ["drag", "x(2)", "x(3)", "z(0)", "z(1)", "grid(2,1)", "a(2)%b", "sn_tracer(1)%scale"]
SEPARATORS = [" ", ", ", "\n", ",\r\n", "\t", " ! drag = 3, it's / 5 \xb0C\n"]


@pytest.fixture(scope="module")
def read_values(tmp_path_factory):
    """Return a function from a namelist's text to the values that gfortran reads from &physics."""
    directory = tmp_path_factory.mktemp("reader")
    (directory / "reader.f90").write_text(READER_SOURCE)
    subprocess.run(["gfortran", "reader.f90", "-o", "reader"], cwd=directory, check=True)

    def run_reader(text):
        return subprocess.check_output(directory / "reader", input=text.encode("latin-1"))

    return run_reader


def edit_namelist(text, target, value):
    namelist = Namelist(text)
    namelist.set_value(target, value)
    return namelist.text


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    items=st.lists(st.tuples(st.sampled_from(ASSIGNMENTS), st.sampled_from(SEPARATORS))),
    delimiters=st.sampled_from([("&physics", "/"), ("$PHYSICS", "$end"), (" &physics", "&end")]),
    element=st.sampled_from(ELEMENTS),
    number=st.floats(-1e30, 1e30),
)
def test_set_value_changes_only_the_target_for_gfortran(
    read_values, items, delimiters, element, number
):
    value = round(number) % 1000 if element.endswith("%b") else number
    body = "".join(assignment + separator for assignment, separator in items)
    head = f"It's R&D\n&other drag = 1 /\n{delimiters[0]}\n{body}"
    tail = f"{delimiters[1]}\ndrag = 2\n"
    edited = edit_namelist(head + tail, f"physics.{element}", value)
    expected = f"{head} {element} = {value!r}\n{tail}"
    assert read_values(edited).replace(b"-0.0", b" 0.0") == read_values(expected).replace(
        b"-0.0", b" 0.0"
    )


@pytest.mark.parametrize(
    "assignment",
    [*(text for text in ASSIGNMENTS if "drag" not in text.lower()[:4]), "date = 2000-01-24_12:00"],
)
def test_set_value_preserves_every_other_byte(tmp_path, assignment):
    text = (
        f"\xef\xbb\xbf! version 7\r\n&physics\n  drag = 0.25 ! \xb0C\n  {assignment}\n/\nLEVELS 3\n"
    )
    path = tmp_path / "input.nml"
    path.write_bytes(text.encode("latin-1"))
    namelist = Namelist.read(path)
    namelist.set_value("drag", 0.5)
    namelist.write(path)
    assert path.read_bytes() == text.replace("0.25", "0.5").encode("latin-1")


@pytest.mark.parametrize(
    ("text", "target", "value", "expected"),
    [
        ("&p x = 1, 1.0, 2*1d0 /", "x", 0.5, "&p x = 0.5, 0.5, 2*0.5 /"),
        ("&p x = 1, 2, x(3) = 3 /", "x(:)", 0.5, "&p x = 0.5, 0.5, x(3) = 0.5 /"),
        ("&p x(1) = 1, x(2) = 2 /", "X(1)", 0.5, "&p x(1) = 0.5, x(2) = 2 /"),
        ("&p\r\n x = 1, 2\r\n/", "x(2)", 0.5, "&p\r\n x = 1, 2\r\n x(2) = 0.5,\r\n/"),
        ("&p n = 5 /", "n", 3.0, "&p n = 3 /"),
        ("&p d%year = 1, d%day = 1 /", "d%year", 1982, "&p d%year = 1982, d%day = 1 /"),
        ("&p end = '0' /", "end", "0001-02-01", "&p end = '0001-02-01' /"),
        ("&p n = 1 /\n&p n = 2 /\n&p /", "p.n", 4, "&p n = 4 /\n&p n = 4 /\n&p /"),
        ("&p n = 1 / &p n = 2 /", "p[2].n", 4, "&p n = 1 / &p n = 4 /"),
        (" &P\n# n = 1, it's\n n=2,\n &\n", "n", 4, " &P\n# n = 1, it's\n n=4,\n &\n"),
    ],
)
def test_set_value_writes_expected_text(text, target, value, expected):
    assert edit_namelist(text, target, value) == expected


@pytest.mark.parametrize(
    ("text", "target", "message"),
    [
        ("&p flag = .true. /", "flag", "p.flag holds a logical"),
        ("&p flag = F, T /", "flag(2)", r"p.flag\(2\) holds a logical"),
        ("&p name = 'a' /", "name", "p.name holds a string"),
        ("&p x = 1, 2 /", "x", "several different values"),
        ("&p x = 1, 2 /", "x(1:2)", "name one element"),
        ("&p d%year = 1 /", "d", "derived type"),
        ("&p x = 1 /\n&q x = 1 /", "x", "exactly one group, and is in 2"),
        ("&physics x = 1 /", "physic.x", "Did you mean 'physics'"),
        ("&p x = 1 /", "p[2].x", "no occurrence 2"),
        ("&p\n x = 1\n", "x", 'no terminating "/"'),
        ("&p\n x = 1\n&q y = 1 /", "x", '&p has no terminating "/"'),
        ("&o /\n&p x = $value /", "x", '&p has no terminating "/"'),
        ("&p\n x = 1, name = 'a /\n", "x", "line 2: .* no closing quote"),
        ("x = 1", "x", "not a Fortran namelist"),
    ],
)
def test_set_value_refuses_unsafe_edit(text, target, message):
    with pytest.raises(InputError, match=message):
        edit_namelist(text, target, 0.5)


def test_group_without_a_terminator_leaves_the_others_editable():
    namelist = Namelist("&p\n x = 1\n!---\n&q\n y = 2\n/\n")
    namelist.set_value("y", 3)
    assert namelist.text == "&p\n x = 1\n!---\n&q\n y = 3\n/\n"
