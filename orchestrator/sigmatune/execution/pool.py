"""Task execution through Parsl: in threads, in a pilot job, or in a batch job for each task."""

import logging
import math
import shutil
import threading
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any, Self

from parsl import Config, DataFlowKernel, ThreadPoolExecutor
from parsl.executors import HighThroughputExecutor
from parsl.executors.errors import BadStateException
from parsl.executors.high_throughput.errors import ManagerLost, WorkerLost

from sigmatune._support.errors import Interrupted, SigmatuneError
from sigmatune.execution.jobs import JobRunner
from sigmatune.execution.machine import PILOT_IDLE_TIMEOUT_SECONDS, Machine
from sigmatune.execution.pilots import PilotProvider
from sigmatune.execution.placement import CorePool
from sigmatune.execution.queue import PILOT_JOB, JobQueue
from sigmatune.execution.schedulers.base import JobRequest
from sigmatune.execution.tasks import Task, TaskFailure, run_in_pilot, run_in_thread
from sigmatune.execution.usage import UsageMeter

logging.getLogger("parsl").addHandler(logging.NullHandler())

_EXTRA_THREAD_COUNT = 1
"""Threads beyond the core count, so that a run is prepared before a core is free. More would only
contend for the interpreter lock, as finished runs are reduced one at a time."""
_MIN_PILOT_WALLTIME_SECONDS = 1800
_PILOT_ROUND_COUNT = 5
"""The number of rounds that a pilot's wall time is sized for."""
_WORKER_START_SECONDS = 2
"""A pilot has only as many workers as each have this much work, but at least the minimum."""
_MIN_WORKER_COUNT = 4
_SHUTDOWN_TIMEOUT_SECONDS = 30


class TaskPool:
    """Runs tasks on a machine. Leaving its context cancels pilots, but not members' own jobs."""

    def __init__(
        self,
        machine: Machine,
        queue: JobQueue | None,
        scratch_directory: Path,
        stop: threading.Event,
        meter: UsageMeter | None = None,
    ) -> None:
        """Run tasks on `machine` or through `queue`, with Parsl's files in `scratch_directory`.

        Setting `stop` ends the tasks that run in threads. `meter` is told about shared cores.
        """
        self.machine, self._queue, self._stop, self._meter = machine, queue, stop, meter
        self._scratch_directory = scratch_directory
        self._cores = CorePool(machine.nodes)
        self._job_runner = JobRunner(queue, stop) if queue else None
        self._pilot_executors: dict[str, HighThroughputExecutor] = {}
        if machine.mode == "here":
            thread_count = sum(machine.nodes) + _EXTRA_THREAD_COUNT
        else:
            thread_count = machine.site.max_jobs
        self._threads = ThreadPoolExecutor(max_threads=thread_count)
        self._threads.start()
        self._kernel: DataFlowKernel | None = None
        """Starts and scales the pilots. Tasks in threads have no use for it."""

    def submit(self, task: Task, own_job: bool, ensemble_size: int) -> Future[Any]:
        """Start `task`, and return a future to pass to `get_failure` when it is done.

        In "queue" mode it runs in its `own_job`, or in a pilot for `ensemble_size` tasks.
        """
        site = self.machine.site
        if self.machine.mode == "here":
            future = self._threads.submit(run_in_thread, {}, task, site, self._cores, self._stop)
        elif own_job:
            assert self._job_runner
            return self._threads.submit(self._job_runner.run_task, {}, task, ensemble_size)
        else:
            future = self._submit_to_pilot(task, ensemble_size)
        if self._meter:
            self._meter.add_task(future, site.charge_factor * task.core_count)
        return future

    def get_failure(self, future: Future[Any]) -> TaskFailure | None:
        """Return why the task of the completed `future` may have no result, if that is known.

        Raise the errors that no retry would fix.
        """
        try:
            result = future.result()
        except ManagerLost, WorkerLost:
            return TaskFailure("lost", "its pilot job was lost")
        except OSError as error:
            return TaskFailure("lost", str(error.strerror or error))
        except BadStateException as error:
            for executor in self._pilot_executors.values():
                if isinstance(executor.executor_exception, SigmatuneError):
                    raise executor.executor_exception from None
            raise error from None
        return result if isinstance(result, TaskFailure) else None

    def is_queued(self, task: Task) -> bool:
        """Return whether `task` has a job of its own that has not started, by the last listing."""
        return bool(
            self.machine.mode == "queue" and self._job_runner and self._job_runner.is_queued(task)
        )

    def duplicate_stuck_job(self, task: Task) -> bool:
        """Submit a second job for `task` if its own is stuck in the queue; return whether."""
        return bool(self._job_runner and self._job_runner.duplicate_stuck_job(task))

    def check_health(self) -> None:
        """Raise `Interrupted` if an interchange has died, for which Parsl would wait forever."""
        for executor in self._pilot_executors.values():
            if executor.interchange_proc and executor.interchange_proc.poll() is not None:
                raise Interrupted("Parsl's interchange process was killed.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type:
            self._stop.set()
        cleanup_thread = threading.Thread(target=self._shut_down_executors, daemon=True)
        cleanup_thread.start()
        cleanup_thread.join(_SHUTDOWN_TIMEOUT_SECONDS)
        if (queue := self._queue) and self._pilot_executors:
            queue.cancel(lambda job: queue.has_kind(PILOT_JOB, job), timeout_seconds=15)
        if not error_type:
            shutil.rmtree(self._scratch_directory, ignore_errors=True)

    def _shut_down_executors(self) -> None:
        if self._kernel:
            self._kernel.cleanup()
        self._threads.shutdown()

    def _submit_to_pilot(self, task: Task, ensemble_size: int) -> Future[Any]:
        """Submit `task` to a pilot for `ensemble_size` tasks like it.

        Parsl serializes a module-level function by its import path. `python_app` would wrap it
        in a closure, whose code object dill cannot serialize on Python 3.15.
        """
        self._kernel = kernel = self._kernel or self._create_kernel()
        labels = [self._ensure_pilot(kernel, task, ensemble_size)]
        arguments = (task, self.machine.site)
        return kernel.submit(
            run_in_pilot, arguments, labels, cache=False, ignore_for_cache=None, app_kwargs={}
        )

    def _create_kernel(self) -> DataFlowKernel:
        config = Config(
            executors=[],
            run_dir=str(self._scratch_directory / f"{time.time_ns():x}"),
            strategy_period=0.2,
            max_idletime=PILOT_IDLE_TIMEOUT_SECONDS,
            initialize_logging=False,
            usage_tracking=0,
        )
        return DataFlowKernel(config)

    def _ensure_pilot(self, kernel: DataFlowKernel, task: Task, ensemble_size: int) -> str:
        """Return the label of the pilot executor for `ensemble_size` tasks shaped like `task`."""
        label = f"pilot-{task.ranks}x{task.threads}"
        if label in self._pilot_executors:
            return label
        assert self._queue
        total_seconds = (
            ensemble_size * task.estimated_seconds if task.estimated_seconds else math.inf
        )
        max_worker_count = max(_MIN_WORKER_COUNT, total_seconds / _WORKER_START_SECONDS)
        worker_count, core_count = self.machine.plan_allocation(
            math.ceil(min(ensemble_size, max_worker_count)), task.ranks, task.threads
        )
        walltime_seconds = min(
            self.machine.site.get_walltime_limit(core_count),
            _MIN_PILOT_WALLTIME_SECONDS + _PILOT_ROUND_COUNT * total_seconds / worker_count,
        )
        log = Path(kernel.run_dir, f"{label}.log")
        template = JobRequest("", "", core_count, walltime_seconds, log, threads=task.threads)
        provider = PilotProvider(self._queue, template)
        if self._meter:
            self._meter.add_shared_jobs(provider.compute_charge)
        executor = provider.create_executor(label, worker_count)
        kernel.add_executors([executor])
        self._pilot_executors[label] = executor
        return label
