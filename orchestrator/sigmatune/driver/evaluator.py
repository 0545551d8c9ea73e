"""Turning a proposal into runs, and their results into the outputs that a method is told."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import cycle

from sigmatune.campaign.directory import Campaign
from sigmatune.campaign.run_store import NO_START_STATE
from sigmatune.campaign.target import Target
from sigmatune.config.experiment import Experiment
from sigmatune.driver.configurations import run_configuration
from sigmatune.driver.results import RoundResults, RunResult, extract_outputs
from sigmatune.driver.runner import Runner
from sigmatune.inference.method import Proposal
from sigmatune.model import Run, State
from sigmatune.observations.vectors import has_same_values
from sigmatune.problem.held_out import select_fitted_outputs
from sigmatune.problem.run_lengths import shorten_run
from sigmatune.problem.target_alignment import align_with_first_runs


class TargetRealignedError(Exception):
    """The first runs changed the target's layout, so their round must be asked for again."""


@dataclass
class Evaluator:
    """Its outputs are the runs' observations, matched to `target`."""

    experiment: Experiment
    target: Target
    runner: Runner
    warm_start: State | None = field(default=None, kw_only=True)
    """The state at which the runs of a warm-started proposal begin. None means a full spin-up."""

    def get_start_indices(self, proposal: Proposal) -> Sequence[int]:
        """Return the index of each start state from which `proposal`'s points are run."""
        if not self.experiment.configurations[proposal.configuration].is_forecast:
            return (NO_START_STATE,)
        state_count = len(self.target.start_states)
        if proposal.start_index is None:
            return range(state_count)[: proposal.start_count]
        return (proposal.start_index % state_count,)

    def count_runs(self, proposal: Proposal) -> int:
        """Return the number of runs that `proposal` adds to the budget."""
        part_count = len(self.experiment.configurations[proposal.configuration].runnable_parts)
        return len(proposal.points) * len(self.get_start_indices(proposal)) * part_count

    def build_template(self, configuration_name: str) -> Run:
        """Return a run of `configuration_name` that is aligned with the target."""
        run = self.experiment.configurations[configuration_name].build_run()
        references = self.target.get_references(configuration_name)
        return replace(run, gaps=self.target.masks, references=references)

    def align_target(
        self, configuration_name: str, results: Sequence[RunResult], start_index: int = 0
    ) -> None:
        """Align and store the target, if `results` are the first of `configuration_name`.

        Raises `TargetRealignedError` if that changes the values that the method was built for.
        """
        runs = [result.output.observed for result in results if result.output]
        if not runs or configuration_name not in self.target.unaligned_configurations:
            return
        site_paths = self.runner.machine.site.paths
        aligned = align_with_first_runs(
            self.experiment, self.target, configuration_name, runs, site_paths, start_index
        )
        layouts = (target.observations[configuration_name] for target in (self.target, aligned))
        is_changed = not has_same_values(*layouts)
        aligned.write(Campaign(self.runner.directory).target_file)
        self.target = aligned
        if is_changed:
            raise TargetRealignedError

    def evaluate(self, proposal: Proposal, round_number: int, ensemble_name: str) -> RoundResults:
        """Run `proposal` with the seeds of round `round_number`, as `ensemble_name`."""
        warm_start = self.warm_start if proposal.length_fraction < 1 else None
        configuration = self.experiment.configurations[proposal.configuration]
        point_count = len(proposal.points)
        start_indices = self.get_start_indices(proposal)
        start_states = [
            warm_start if index == NO_START_STATE else self.target.start_states[index]
            for index in start_indices
        ]
        template = self.build_template(configuration.name)
        template = replace(template, windows=proposal.window_count, has_optional_windows=True)
        if proposal.length_fraction < 1:
            template = shorten_run(configuration, template, proposal.length_fraction)
        runs = self.experiment.build_runs(
            template, proposal.points, round_number, [start_states] * point_count
        )
        if configuration.is_forecast and self.target.references:
            runs = [
                replace(run, references=self.target.get_references(configuration.name, index))
                for run, index in zip(runs, cycle(start_indices), strict=False)
            ]
        results = run_configuration(
            self.runner,
            ensemble_name,
            configuration,
            runs,
            not configuration.is_forecast,
            proposal.max_deferred_count,
        )
        for position, index in enumerate(start_indices):
            same_start = results[position :: len(start_indices)]
            self.align_target(configuration.name, same_start, max(index, 0))
        return self.match_results(proposal, results, template.length)

    def match_results(
        self, proposal: Proposal, results: list[RunResult], run_length: float
    ) -> RoundResults:
        """Return the `results` of `proposal`'s runs of `run_length`, matched to the target."""
        layout, point_count = self.target.observations[proposal.configuration], len(proposal.points)
        windows = extract_outputs(results, layout, proposal.window_count)
        row_count = len(results) // point_count * proposal.window_count
        fitted = select_fitted_outputs(
            self.experiment, self.target, proposal.configuration, windows
        )
        method_outputs = fitted.reshape(point_count, row_count, fitted.shape[-1])
        by_row = [[result] for result in results]
        return RoundResults(by_row, method_outputs, windows.mean(1), run_length=run_length)
