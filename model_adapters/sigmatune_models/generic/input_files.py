"""The templates and namelists of the `command` adapter, and the values that they receive."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from sigmatune.model import InputError, add_error_context, format_suggestion
from sigmatune_models.generic.placeholders import fill_placeholders, find_placeholders, get_value
from sigmatune_models.generic.staging import StagingPlan
from sigmatune_models.namelist import Namelist, Target, Value, read_verbatim


@dataclass(frozen=True)
class Binding:
    """A namelist variable, and the name of its value or a text with placeholders."""

    source: Path
    target: Target
    expression: str

    @property
    def value_names(self) -> list[str]:
        return find_placeholders(self.expression) or [self.expression]

    def evaluate_expression(self, values: Mapping[str, Value]) -> Value:
        """Return what the variable is set to, given the named `values` of a run."""
        if find_placeholders(self.expression):
            return fill_placeholders(self.expression, values)
        return get_value(self.expression, values)


def split_key(key: str) -> tuple[str, str]:
    """Return the file name, or "", and the variable in a `key` of `model.set`."""
    file_name, separator, variable = key.partition(":")
    return (file_name, variable) if separator and "(" not in file_name else ("", key)


class InputFiles:
    """The edited files of `plan`. `assignments` is `model.set`, and `parameters` are tuned."""

    def __init__(
        self, plan: StagingPlan, assignments: Mapping[str, str], parameters: Collection[str]
    ) -> None:
        self._plan = plan
        self._texts: dict[Path, str] = {}
        self._namelists: dict[Path, Namelist] = {}
        for source in plan.edited_files.values():
            with add_error_context(source):
                self._texts[source] = read_verbatim(source)
                if source in plan.namelists.values():
                    self._namelists[source] = Namelist(self._texts[source])
        if assignments and not self._namelists:
            raise InputError("set requires model.namelist. A template takes {{name}} instead.")
        self._bindings: list[Binding] = []
        for key, expression in assignments.items():
            with add_error_context(f'set."{key}"'):
                binding = self._resolve_key(key, expression)
                if self._is_bound(binding):
                    raise InputError("another key of model.set names the same variable.")
                self._bindings.append(binding)
        for name in parameters:
            with add_error_context(f"the parameter {name}"):
                self._bind_parameter(name)

    @property
    def value_names(self) -> set[str]:
        """The names of the values that reach the model through these files."""
        names = {name for text in self._texts.values() for name in find_placeholders(text)}
        return names.union(*(binding.value_names for binding in self._bindings))

    def read_default(self, name: str) -> float | None:
        """Return the number in the namelists that the parameter `name` replaces, if any."""
        values = {
            self._namelists[binding.source].read_number(binding.target)
            for binding in self._bindings
            if binding.expression == name
        }
        return values.pop() if len(values) == 1 else None

    def render_files(self, values: Mapping[str, Value]) -> dict[Path, str]:
        """Return the text of each edited file for the named `values`, by the path of its source."""
        texts = {}
        for source, text in self._texts.items():
            with add_error_context(source):
                texts[source] = fill_placeholders(text, values)
                if source in self._namelists:
                    namelist = Namelist(texts[source])
                    for binding in (item for item in self._bindings if item.source == source):
                        namelist.set_value(binding.target, binding.evaluate_expression(values))
                    texts[source] = namelist.text
        return texts

    def _resolve_key(self, key: str, expression: str) -> Binding:
        """Return the binding for a `key` of `model.set`, which may start with "FILE:"."""
        file_name, variable = split_key(key)
        if not file_name:
            target = Target.from_text(key)
            return Binding(self._select_source(target), target, expression)
        sources = {str(path): source for path, source in self._plan.namelists.items()}
        if file_name not in sources:
            suggestion = format_suggestion(file_name, sources)
            raise InputError(f"{file_name!r} is not among the namelists. {suggestion}")
        return Binding(sources[file_name], Target.from_text(variable), expression)

    def _select_source(self, target: Target) -> Path:
        """Return the one namelist that has the variable of `target`, or else its group."""
        sources = [path for path, item in self._namelists.items() if item.find_groups(target)]
        sources = sources or [
            path
            for path, namelist in self._namelists.items()
            if len(self._namelists) == 1 or target.group in {g.name for g in namelist.groups}
        ]
        if len(sources) != 1:
            raise InputError(
                f"{target.designator} must be in exactly one namelist, and is in {len(sources)}. "
                f'Name it in model.set as "FILE:GROUP.{target.designator}", where FILE is one of: '
                f"{', '.join(map(str, self._plan.namelists))}."
            )
        return sources[0]

    def _bind_parameter(self, name: str) -> None:
        """Bind the parameter `name` to its namesake variable, unless `model.set` directs it."""
        try:
            target = Target.from_text(name)
        except InputError:
            return  # not a Fortran name
        group_count = sum(len(item.find_groups(target)) for item in self._namelists.values())
        explicit = [item.target for item in self._bindings if name in item.value_names]
        is_directed = any(target.designator.shares_storage(item.designator) for item in explicit)
        if not group_count or is_directed or (group_count > 1 and name in self.value_names):
            return
        if not self._is_bound(binding := Binding(self._select_source(target), target, name)):
            self._bindings.append(binding)

    def _is_bound(self, binding: Binding) -> bool:
        """Return whether the variable of `binding` already has another."""
        namelist = self._namelists[binding.source]
        groups = namelist.find_groups(binding.target)
        return any(
            group in groups
            for other in self._bindings
            if (other.source, other.target.designator)
            == (binding.source, binding.target.designator)
            for group in namelist.find_groups(other.target)
        )
