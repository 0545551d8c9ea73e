"""Model and target over the same months: what `check` foresees, and periods of uneven years."""

from pathlib import Path

import numpy as np
import pytest
import tomli_w

import sigmatune
from support.observations import (
    GLOBAL_MEAN,
    MONTH_EDGES,
    MONTH_NUMBERS,
    add_time_axis,
    build_dataset,
    check_refusal,
    compare_files,
    compute_residuals,
    save_datasets,
)

MONTHLY_MODEL = """#!/bin/sh
echo year,month,T > out.csv
for n in $(seq 0 $(($1 - 1))); do echo "$((n / 12 + 2001)),$((n % 12 + 1)),$2"; done >> out.csv
"""
WHOLE_YEAR, SUMMER = range(1, 13), (6, 7, 8)


@pytest.mark.parametrize(
    ("discard", "length", "target_months", "keys", "message"),
    [
        (1, 3, WHOLE_YEAR, {}, r"runs cover the months \[2, 3\] and the target \[1, 2"),
        (1, 4, SUMMER, {}, r"runs cover the months \[2, 3, 4\] and the target \[6, 7, 8\]"),
        (1, 7, WHOLE_YEAR, {"months": "JJA"}, r"needs the months \[8\]"),
        (1, 12, WHOLE_YEAR, {"by": "season"}, r"needs the months \[1\]"),
        (1, 3, WHOLE_YEAR, {"seasonal": False}, ""),
        (5, 8, SUMMER, {}, ""),
        (1, 13, SUMMER, {}, ""),
        (1, 13, WHOLE_YEAR, {"by": "month"}, ""),
    ],
)
def test_check_compares_the_months_of_the_long_runs_after_a_one_month_trial(
    discard, length, target_months, keys, message
):
    Path("model.sh").write_text(MONTHLY_MODEL)
    Path("target.csv").write_text("month,T\n" + "".join(f"{m},{m}\n" for m in target_months))
    model = {"run": "sh model.sh {{months}} {{a}}", "links": "model.sh", "output": "out.csv"}
    experiment = {
        "model": {"adapter": "command"} | model,
        "parameters": {"a": 1},
        "long": {"length": f"{length} months", "discard": f"{discard} months"},
        "observe": {"variable": "T", "target": {"file": "target.csv"}, "noise": 0.1} | keys,
    }
    Path("experiment.toml").write_text(tomli_w.dumps(experiment))
    with check_refusal(message, control=not message, required=True):
        sigmatune.check("experiment.toml")


def build_seasonal_cycle(month_count, is_daily=False):
    """Return `month_count` months from January 2001, in which T is the month's number."""
    lengths = np.resize(np.diff(MONTH_EDGES), month_count).astype(int)
    edges, values = np.append(0, lengths.cumsum()), np.resize(MONTH_NUMBERS, month_count)
    if is_daily:
        edges, values = np.arange(edges[-1] + 1), np.repeat(values, lengths)
    attributes = {"units": "days since 2001-01-01", "calendar": "noleap"}
    return add_time_axis(build_dataset(0.0, [0.0], [0.0]), edges, values, attributes)


@pytest.mark.parametrize("is_daily", [False, True])
def test_each_time_of_year_counts_once_in_a_period_that_is_not_whole_years(is_daily):
    model, target = build_seasonal_cycle(16, is_daily), build_seasonal_cycle(31, is_daily)
    files = save_datasets(model), save_datasets(target)
    run, aligned = compare_files(*files, length=365 + 120, discard=31, mean=GLOBAL_MEAN)
    annual_mean = np.average(MONTH_NUMBERS, weights=np.diff(MONTH_EDGES))
    assert [run.values.item(), aligned.values.item()] == pytest.approx([annual_mean] * 2)


@pytest.mark.parametrize("empty_indices", [[0], [0, 12], [*range(3, 12), *range(15, 24)]])
def test_empty_records_of_a_target_do_not_shift_its_seasons(empty_indices):
    target = build_seasonal_cycle(24)
    target["T"][empty_indices] = np.nan
    keys = {"length": 365, "discard": 0, "mean": GLOBAL_MEAN}
    assert compute_residuals(build_seasonal_cycle(12), target, **keys) == pytest.approx([0])


def test_variance_of_daily_records_is_not_compared_with_that_of_monthly_ones(control):
    model, target = build_seasonal_cycle(12, is_daily=not control), build_seasonal_cycle(12)
    with check_refusal("variances are not comparable", control=control, required=True):
        residuals = compute_residuals(model, target, length=365, discard=0, statistic="variance")
        assert residuals == pytest.approx([0])


def test_target_with_one_record_is_the_variance_itself():
    model, target = build_seasonal_cycle(2), build_dataset(31 * 28 / 59**2, [0.0], [0.0], "K2")
    residuals = compute_residuals(model, target, length=59, discard=0, statistic="variance")
    assert residuals == pytest.approx([0])
