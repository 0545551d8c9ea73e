"""JSON Schemas of the files that users write, for editors. They know only the usual spelling."""

from typing import Any

from pydantic.json_schema import models_json_schema

from sigmatune.config.experiment import Experiment
from sigmatune.execution.sites import Site
from sigmatune.model import load_adapters
from sigmatune.problem.registry import METHODS

type Schema = dict[str, Any]
_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


def build_experiment_schema() -> Schema:
    """Return the schema of an experiment file, with every installed adapter and method."""
    settings_types = {name: adapter.settings_type for name, adapter in load_adapters().items()}
    models: list[Any] = [Experiment, *dict.fromkeys(settings_types.values())]
    references, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]
    root = definitions.pop("Experiment")
    root["properties"]["model"] = {
        "properties": {"adapter": {"enum": [*settings_types]}},
        "required": ["adapter"],
        "allOf": [
            {
                "if": {"properties": {"adapter": {"const": name}}},
                "then": references[settings_type, "validation"],
            }
            for name, settings_type in settings_types.items()
        ],
    }
    definitions["MethodSettings"]["properties"]["name"]["enum"] = [*METHODS]
    definitions["Parameter"] = {"anyOf": [{"type": "number"}, definitions["Parameter"]]}
    months = definitions["ObservationSpec"]["properties"]["months"]
    months["items"] = {"type": ["integer", "string"]}
    period = {"type": "array", "minItems": 2, "maxItems": 2}
    definitions["TargetSpec"]["properties"]["period"] = period
    return _adapt_to_toml(_DIALECT | root | schema)


def build_site_schema() -> Schema:
    """Return the schema of a site file."""
    schema = Site.model_json_schema()
    schema["properties"]["extends"] = {"type": "string", "description": "A site, or a file."}
    return _adapt_to_toml(_DIALECT | schema)


def _adapt_to_toml(node: Any) -> Any:
    """Return `node` without nulls, which TOML lacks, and with one value allowed for any list."""
    if isinstance(node, list):
        return [_adapt_to_toml(item) for item in node if item != {"type": "null"}]
    if not isinstance(node, dict):
        return node
    node = {
        key: _adapt_to_toml(value)
        for key, value in node.items()
        if value is not None and key != "title"
    }
    if "items" in node:
        annotations = {key: node.pop(key) for key in ("description", "default") if key in node}
        return annotations | {"anyOf": [node, node["items"]]}
    return node


SCHEMA_BUILDERS = {"experiment": build_experiment_schema, "site": build_site_schema}
