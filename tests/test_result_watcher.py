"""The rate and the latency of the checks for result files."""

import threading
from contextlib import ExitStack
from pathlib import Path

from sigmatune.execution.result_watcher import ResultWatcher
from support.commands import wait_until


def test_files_that_exist_are_found_without_a_delay_between_them(tmp_path, monkeypatch):
    monkeypatch.setattr("sigmatune.execution.result_watcher.MISS_INTERVAL_SECONDS", 60)
    watcher = ResultWatcher(threading.Event(), lambda: False)
    with ExitStack() as stack:
        events = [stack.enter_context(watcher.watch_file(tmp_path)) for _ in range(50)]
        assert all(event.wait(10) for event in events)


def test_absent_file_does_not_hide_a_later_one(tmp_path):
    watcher = ResultWatcher(threading.Event(), lambda: False)
    with watcher.watch_file(tmp_path / "a") as first, watcher.watch_file(tmp_path / "b") as second:
        (tmp_path / "b").touch()
        assert second.wait(10)
        assert not first.is_set()


def test_thread_ends_with_the_last_watch_and_restarts_for_the_next(tmp_path):
    watcher, threads = ResultWatcher(threading.Event(), lambda: False), set(threading.enumerate())
    with watcher.watch_file(tmp_path / "absent"):
        assert set(threading.enumerate()) - threads
    wait_until(lambda: set(threading.enumerate()) <= threads)
    with watcher.watch_file(tmp_path) as event:
        assert event.wait(10)


def test_paused_watcher_makes_no_check_and_still_reports_a_stop(tmp_path, monkeypatch):
    stop, checked_paths = threading.Event(), []
    monkeypatch.setattr(Path, "exists", lambda path: checked_paths.append(path))
    with ResultWatcher(stop, lambda: True).watch_file(tmp_path) as event:
        assert not event.wait(0.3)
        stop.set()
        assert event.wait(10)
    assert not checked_paths
