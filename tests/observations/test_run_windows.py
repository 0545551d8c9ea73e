"""The averaging period of a run, and the refusal of output that does not cover it."""

import numpy as np
import pytest

from sigmatune import InputError
from support.observations import GLOBAL_MEAN, reduce_run, write_field, write_series

ELAPSED = {"units": "days"}
FROM_START = {"units": "days since 0001-01-01", "calendar": "noleap"}


def write_means(edges, attributes=FROM_START):
    """Write means between `edges` whose values count the records from 0."""
    bounds = np.column_stack([edges[:-1], edges[1:]]).astype(float)
    write_series(bounds[:, 1], attributes, np.arange(len(bounds), dtype=float), bounds)


@pytest.mark.parametrize("epoch", [0, 5000])
@pytest.mark.parametrize("first_day", [0, 10])
def test_reduce_averages_the_snapshots_after_the_spin_up(epoch, first_day):
    days = np.arange(first_day, 101, 10.0)
    write_series(epoch + days, FROM_START, days)
    assert reduce_run(["input.nc"], 100, 50).values == pytest.approx([80])


def test_reduce_accepts_daily_records_stamped_with_their_start():
    write_series(np.arange(100.0), ELAPSED, np.arange(100.0))
    assert reduce_run(["input.nc"], 100, 50).values == pytest.approx([74.5])


@pytest.mark.parametrize(("unit_months", "first"), [(1, 0), (1, 0.5), (1, 1)])
def test_reduce_accepts_monthly_means_without_bounds_at_any_stamp(unit_months, first):
    attributes = {"units": "months since 2001-01-01", "calendar": "360_day"}
    write_series(first + unit_months * np.arange(24.0), attributes, np.repeat([0.0, 1], 12))
    assert reduce_run(["input.nc"], 720, 360).values == pytest.approx([1])


def test_reduce_accepts_output_that_starts_after_the_spin_up():
    write_means([200, 300, 400])
    assert reduce_run(["input.nc"], 400, 200, windows=2).values == pytest.approx([0, 1])


def test_reduce_weights_a_record_by_its_overlap_with_the_period():
    write_means([0, 10, 20, 30, 40])
    expected = np.average([1, 2, 3], weights=[5, 10, 10])
    assert reduce_run(["input.nc"], 40, 15).values == pytest.approx([expected])


@pytest.mark.parametrize(
    ("calendar", "year_lengths"), [("standard", [366, 365, 365, 365] * 2), ("360_day", [360] * 8)]
)
def test_reduce_takes_whole_years_in_the_calendar_of_the_output(calendar, year_lengths):
    write_means(
        np.cumsum([0, *year_lengths]), {"units": "days since 2000-01-01", "calendar": calendar}
    )
    expected = np.average(range(5, 8), weights=year_lengths[5:])
    assert reduce_run(["input.nc"], 8 * 365, 5 * 365).values == pytest.approx([expected])


@pytest.mark.parametrize("epoch", [0, 5000])
@pytest.mark.parametrize(
    "days",
    [[0], [0, 200], [0, 100, 200], range(201), range(1, 201), range(399), range(0, 900, 100)],
    ids=str,
)
def test_reduce_refuses_snapshots_that_do_not_end_with_the_run(days, epoch):
    write_series(epoch + np.array(days, float), FROM_START, np.ones(len(days)))
    with pytest.raises(InputError, match="the run's 400"):
        reduce_run(["input.nc"], 400, 200)


@pytest.mark.parametrize(
    ("edges", "message"),
    [
        ([0, 200], "after 200 of the run's 400"),
        ([0, 100, 200, 300], "after 300 of the run's 400"),
        ([5000, 5100, 5200], "after 200 of the run's 400"),
        ([0, 400], "includes part of the spin-up"),
        ([300, 350, 400], "lacks the start"),
        ([0], "no records"),
    ],
)
def test_reduce_refuses_means_that_do_not_cover_the_period(edges, message):
    write_means(edges)
    with pytest.raises(InputError, match=message):
        reduce_run(["input.nc"], 400, 200)


def test_reduce_refuses_a_final_state_from_before_the_end():
    write_series([0.0, 1], ELAPSED, [5.0, 6])
    assert reduce_run(["input.nc"], 1, None).values == pytest.approx([6])
    with pytest.raises(InputError, match="after 1 of the run's 2"):
        reduce_run(["input.nc"], 2, None)


def test_reduce_reads_only_the_files_that_output_names():
    write_field("atm.h0.nc", 280.0)
    write_field("atm.h1.nc", 290.0)
    series = reduce_run(["atm.h0.nc", "atm.h1.nc"], output="*.h1.nc", mean=GLOBAL_MEAN)
    assert series.values == pytest.approx([290])
