"""Tables, as scripts write them and spreadsheets save them."""

from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sigmatune import InputError
from support.observations import (
    GLOBAL_MEAN,
    LAT,
    LON,
    build_dataset,
    compare_files,
    estimate_offset,
    observe_value,
    read_target,
    save_datasets,
    write_dataset,
    write_field,
)


def test_observe_reads_asterisks_as_missing_values(control):
    """A table with 280, *** and 290 at three longitudes: mean 285."""
    missing = "NaN" if control else "***"
    Path("input.csv").write_text(f"lat,lon,T (K)\n0,0,280\n0,120,{missing}\n0,240,290\n")
    assert observe_value("input.csv") == pytest.approx(285)


def test_calibration_reads_a_column_name_with_digits_and_a_hyphen(control):
    """target.variable = "24N-90N", a column whose mean is 281 K, against 280 K: offset 1."""
    name = "North" if control else "24N-90N"
    write_field("base.nc", 280.0)
    Path("target.csv").write_text(f"Year,Glob,{name}\n2001,288,280.5\n2002,289,281.5\n")
    target = f'file = "target.csv", variable = "{name}", units = "K"'
    assert estimate_offset(f"mean = {GLOBAL_MEAN}", target) == pytest.approx(1, abs=0.05)


def test_observe_reads_iso_dates(control):
    """A table with values 1 to 12 at times 2001-01-15 to 2001-12-15: JJA is 7."""
    heading, row = ("year,month", "2001,{0},{0}") if control else ("time", "2001-{0:02}-15,{0}")
    rows = [row.format(month) for month in range(1, 13)]
    Path("input.csv").write_text("\n".join([f"{heading},T (K)", *rows]))
    assert observe_value("input.csv", months="JJA") == pytest.approx(7, abs=0.02)


def read_table(text, **keys):
    Path("table.csv").write_text(text, newline="")
    return read_target(["table.csv"], noise=1, **keys).mean


@pytest.mark.parametrize(
    "text",
    [
        "lat,t (K)\n-30,290.5\n60,270.25\n",
        "\ufeffLatitude;T [degC]\r\n60;-2,9\r\n\r\n-30;17,35\r\n;\r\n",
        'Zonal mean t, from stations\n\n"lat","source","t (K)"\n-30,"a, b",290.5\n60,c,270.25',
        "# lat t\n  -30   290.5\n   60  2.7025e2\n",
        "lat  T (deg K)\n -3.0D+01  2.905d2\n 6.0D+01  0.27025+003\n",
        "t\tlat\n290.5\t\N{MINUS SIGN}30\n270.25\t60\n",
    ],
)
def test_read_target_reads_tables_as_people_save_them(text):
    series = read_table(text, mean="lon").convert_to("K")
    assert series.coords == {"lat": [-30, 60]}
    assert series.values[0] == pytest.approx([290.5, 270.25])


@settings(max_examples=40)
@given(
    st.sampled_from([";", "\t", ","]),
    st.sampled_from(["\n", "\r\n", "\n\n", "\r\n||\r\n"]),
    st.sampled_from(["", "\ufeff", "Mean temperature, 2001\n"]),
    st.sampled_from(["lat|t (K)", "LATITUDE|T [K]", "Lat|T\n|(K)"]),
    st.sampled_from(["1260.5", '"1260,5"', '"1,260.5"', '"1.260,5"', '"1\xa0260,5"']),
)
def test_read_target_is_invariant_to_how_a_table_is_saved(
    separator, newline, title, header, number
):
    text = title + f"{header}\n60|{number}\n-30|2\n".replace("\n", newline)
    series = read_table(text.replace("|", separator))
    assert (series.values[0], series.units) == (pytest.approx([2, 1260.5]), "K")


@pytest.mark.parametrize("name", ["J-D", "Sea level", "lambda", "T2m (global)", "pressure"])
def test_read_target_reads_a_column_of_any_name(name):
    text = f"Year,J,D,{name}\n2001,0,0,1\n2002,0,0,***\n2003,0,0,3\n"
    assert read_table(text, target={"variable": name}).values == pytest.approx([2])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lat,t\n0,1\n0,2\n", "line 3 repeats"),
        ("lat,t\n0,1\n#N/A,2\n", "line 3 has no lat"),
        ("lat,t\n0,1,5\n", "line 2 has more cells"),
        ('lat,t\n0,"1,234"\n', "line 2: '1,234' is not an unambiguous number"),
        ("lat,x\n0,1\n", "no column named 't'"),
        ("lat,t,t\n0,1,2\n", "two columns"),
        ("date,t\n01/02/2001,1\n", "line 2: '01/02/2001' is not an ISO 8601 date"),
        ("lat,t\n0,1\n1", "truncated"),
    ],
)
def test_read_target_refuses_an_ambiguous_table_by_line(text, message):
    with pytest.raises(InputError, match=f"table.csv: .*{message}"):
        read_table(text, variable="t")


@given(
    st.lists(
        st.sampled_from(
            ["lat", "t", "month", "year", "date", ",", ";", "\n", "1", "-2.5", '"', " ", "inf"]
        )
    )
)
def test_read_target_raises_only_input_errors_for_any_table(pieces):
    try:
        series = read_table("lat,t" + "".join(pieces))
    except InputError:
        return
    assert series.size


@pytest.mark.parametrize(
    "target",
    ['file = "rows.csv"', 'file = "numbered.csv"', 'file = "named.csv"', "value = [1, 11, 21]"],
)
def test_calibration_matches_a_vector_with_a_table_or_list(target):
    write_dataset("base.nc", T=("mode", [0.0, 10, 20], {}))
    Path("rows.csv").write_text("T\n1\n11\n21\n")
    Path("numbered.csv").write_text("index,T\n3,21\n1,1\n2,11\n")
    Path("named.csv").write_text("mode,T\nfirst,1\nsecond,11\nthird,21\n")
    assert estimate_offset("", target, noise=0.1) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize(
    ("heading", "cells"),
    [
        ("date", ["200105", "200106", "200107"]),
        ("time", ["20010515", "20010615", "20010715"]),
        ("date", ["15/05/2001", "15/06/2001", "15/07/2001"]),
        ("date", ["5/15/2001", "6/15/2001", "7/15/2001"]),
        ("date", ["01.05.2001", "01.06.2001", "01.07.2001"]),
        ("time", ["15 May 2001", "15 Jun 2001", "15 Jul 2001"]),
        ("date", ["2001.375", "2001.458", "2001.542"]),
        ("yr,mon", ["2001,May", "2001,June", "2001,JUL"]),
    ],
)
def test_observe_reads_dates_as_archives_and_spreadsheets_write_them(heading, cells):
    rows = [f"{cell},{month}" for month, cell in enumerate(cells, 5)]
    Path("input.csv").write_text("\n".join([f"{heading},T", *rows]))
    assert observe_value("input.csv", months=6) == pytest.approx(6)


@pytest.mark.parametrize(
    ("cells", "message"),
    [(["01/05/2001", "01/06/2001"], "day or the month"), (["36906", "36937"], "ISO 8601")],
)
def test_observe_refuses_ambiguous_dates(cells, message):
    Path("input.csv").write_text("\n".join(["date,T", *(f"{cell},1" for cell in cells)]))
    with pytest.raises(InputError, match=message):
        observe_value("input.csv")


@pytest.mark.parametrize(
    ("values", "expected"),
    [((280, -999, 290), 285), ((1, -99.99, 3), 2), ((-1200, -999, -600), -933)],
)
def test_observe_reads_a_code_far_from_the_other_values_as_a_gap(values, expected):
    rows = [f"0,{120 * index},{value}" for index, value in enumerate(values)]
    Path("input.csv").write_text("\n".join(["lat,lon,T", *rows]))
    assert observe_value("input.csv") == pytest.approx(expected)


def test_read_target_orders_a_profile_by_its_column_p():
    Path("target.csv").write_text("p (hPa),T\n850,280\n500,250\n")
    mean = read_target(["target.csv"], noise=1).mean
    assert (mean.coords, mean.values.tolist()) == ({"lev": [500, 850]}, [[250, 280]])


def test_stations_are_compared_with_the_cells_that_contain_them():
    Path("target.csv").write_text("lat,lon,T\n51.5N,2E,0\n33.9°S,151.2°E,0\n40.7,-74,0\n")
    files = save_datasets(build_dataset(1000 * LAT[:, None] + LON))
    run, aligned = compare_files(files, ["target.csv"])
    actual = run.values[0][aligned.valid_mask]
    assert actual == pytest.approx(np.array([-35_000 + 155, 45_000 + 285, 55_000 + 5]))
