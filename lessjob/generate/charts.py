"""The packaging that follows from the table of stages and the job models.

That is each stage's chart and its target in the Dockerfile, the charts' schemas, and the defaults that their
templates need. The Makefile and the wheel take their lists from those files.
"""

import json
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from lessjob import __version__
from lessjob.job import secrets
from lessjob.job.curation import Curation
from lessjob.job.evaluation import Evaluate
from lessjob.job.file import HELM_KEYS
from lessjob.job.kubernetes import Kubernetes
from lessjob.job.ranking import Features, Job, Warmup
from lessjob.scoring import METHODS
from lessjob.stages.stage import Stage
from lessjob.stages.table import STAGES, stages_of

_WRITTEN = "Written by `make generate`."
_TARGETS = f"# The stages of a ranking. {_WRITTEN}\n"

Schema = dict[str, Any]

_DRAFT = "http://json-schema.org/draft-07/schema#"  # the newest that Helm 3 and 4 both read
_NUMBER_AS_TEXT = r"^[0-9.]+([eE][-+]?[0-9]+)?$"
_EXACT = 2**53 - 1  # Helm holds numbers as doubles, and would round a larger seed
_BY_NAME, _LISTED, _SINGLE = ("properties", "$defs"), ("anyOf",), ("items", "additionalProperties")


def values_schema(model: type[BaseModel]) -> Schema:
    """It lets through every spelling that the model does. The pod then applies the model's finer rules."""
    schema = _loosened(model.model_json_schema())
    schema["properties"] |= {key: {"type": "object"} for key in HELM_KEYS}
    return {"$schema": _DRAFT, **schema}


def _loosened(schema: Schema) -> Schema:
    schema = {key: value for key, value in schema.items() if key not in ("title", "default")}
    # Null is let through below. Without this alternative, Helm names the faulty key and not its parent.
    others = [option for option in schema.get("anyOf", []) if option != {"type": "null"}]
    if len(others) == 1:
        del schema["anyOf"]
        return _loosened(others[0] | schema)

    for key, value in schema.items():
        if key in _BY_NAME:
            schema[key] = {name: _loosened(inner) for name, inner in value.items()}
        elif key in _LISTED:
            schema[key] = [_loosened(inner) for inner in value]
        elif key in _SINGLE and isinstance(value, dict):
            schema[key] = _loosened(value)

    if kind := schema.get("type"):
        schema["type"] = list(dict.fromkeys([kind, "null"]))
        if kind == "string":
            schema["type"].append("number")
        elif kind in ("integer", "number"):
            schema["type"].append("string")
            schema["pattern"] = _NUMBER_AS_TEXT
        if kind == "integer":
            schema.setdefault("maximum", _EXACT)
    if "enum" in schema:
        schema["enum"] = [*schema["enum"], None]
    return schema


def _pipeline_schema(ranking: Schema, curation: Schema) -> Schema:
    """The controller runs either kind of file."""
    own = {"type": "object", "properties": {"command": {"const": "curate"}}, "required": ["command"]}
    definitions: Schema = {}
    branches = {}
    for branch, name, schema in (("then", "curation", curation), ("else", "ranking", ranking)):
        renamed = json.loads(json.dumps(schema).replace('"#/$defs/', f'"#/$defs/{name}.'))
        definitions |= {f"{name}.{key}": value for key, value in renamed.pop("$defs").items()}
        del renamed["$schema"]
        branches[branch] = renamed
    condition = {"properties": {"lessjob": own}, "required": ["lessjob"]}
    return {"$schema": _DRAFT, "if": condition, **branches, "$defs": definitions}


def _defaults() -> dict[str, Any]:
    return {
        "warmup": {"epochs": Warmup().epochs},
        "features": {"shards": Features().shards},
        "evaluate": Evaluate(top=[1]).model_dump(mode="json", include={"arms", "seeds"}, exclude_none=True),
        "methods": list(METHODS),
        "shards": Curation.model_fields["shards"].default,
        "kubernetes": Kubernetes().model_dump(mode="json", exclude_none=True),
    }


def _chart(stage: Stage) -> dict[str, str]:
    """The files of a stage's chart, apart from its links."""
    about = {"apiVersion": "v2", "name": stage.name, "description": stage.summary}
    about |= {"version": __version__, "appVersion": __version__, "kubeVersion": ">=1.29.0-0"}
    arguments = f'"root" . "stage" "{stage.name}"'
    lines = [f"{{{{- /* {_WRITTEN} */ -}}}}"]
    if stage.wanted and not stage.wanted(_job()):
        message = f"This job has no {stage.name} section, so that stage has nothing to do. Add one."
        lines.append(f'{{{{- $_ := required "{message}" .Values.{stage.name} -}}}}')
    if stage.indexes:
        lines.append('{{- $job := include "lessjob.filled" . | fromJson -}}')
        arguments += f' "units" ({stage.indexes})'
    if stage.loads_model:
        arguments += ' "loadsModel" true'
    if 0 < len(methods := _needed_by(stage)) < len(METHODS):
        arguments += f' "neededBy" {_listed(methods)}'
    lines.append(f'{{{{ include "lessjob.job" (dict {arguments}) }}}}')
    command = f"helm install NAME charts/{stage.name} -f job.yaml"
    library = [{"name": "lessjob", "version": __version__}]
    return {
        "Chart.yaml": f"# {_WRITTEN}\n"
        + yaml.safe_dump(about | {"dependencies": library}, sort_keys=False, width=200),
        "values.yaml": f"# The values are a job file: {command}. See docs/helm.md.\n",
        "templates/job.yaml": "\n".join(lines) + "\n",
        "templates/NOTES.txt": _notes(stage),
        "README.md": _readme(stage),
    }


def _needed_by(stage: Stage) -> list[str]:
    return [method for method in METHODS if stage in stages_of(_job(methods=[method]))]


def _listed(names: list[str]) -> str:
    return f"(list {' '.join(map(json.dumps, names))})"


def _after(stage: Stage) -> list[Stage]:
    return [*STAGES.values()][[*STAGES].index(stage.name) + 1 :]


def _publishes(stage: Stage) -> bool:
    return STAGES["score"] not in _after(stage)


def _notes(stage: Stage) -> str:
    later = " ".join(_listed([other.name, *_needed_by(other)]) for other in _after(stage))
    arguments = f'"root" . "publishes" {json.dumps(_publishes(stage))} "later" (list {later})'
    return f'{{{{- /* {_WRITTEN} */ -}}}}\n{{{{ include "lessjob.notes" (dict {arguments}) }}}}\n'


def _readme(stage: Stage) -> str:
    def install(name: str) -> str:
        return f"helm install {name} charts/{name} --values job.yaml --wait --wait-for-jobs --timeout 24h"

    needs = ", ".join(f"`{name}`" for name in dict.fromkeys(stage.needs(_job())))
    paragraphs = [
        f"<!-- {_WRITTEN} -->\n# {stage.name}",
        f"{stage.summary}\nThe values are a job file whose inputs are all `s3://` or `hf://` locations.",
        f"With the default `methods`, it needs {needs} to have finished."
        if needs
        else "It is the first stage.",
        f"```sh\n{install(stage.name)}\n```",
    ]
    if _publishes(stage):
        download = "aws s3 sync s3://my-bucket/runs/advice/results results"
        paragraphs += ["Download the results from the job's `store`:", f"```sh\n{download}\n```"]
    if later := [other.name for other in _after(stage) if _needed_by(other)]:
        paragraphs += [f"The next stage is `{later[0]}`:", f"```sh\n{install(later[0])}\n```"]
    more = "`docs/helm.md` in lessjob's repository goes from an empty bucket to a ranking."
    return "\n\n".join([*paragraphs, more]) + "\n"


def _job(**keys: Any) -> Job:
    """The least job, to ask the table about."""
    return Job.from_values(
        {"name": "-", "store": "/", "model": {"name": "/"}, "pool": "/", "targets": {"a": "/"}} | keys
    )


def _dockerfile(text: str) -> str:
    targets = (
        f'\nFROM lessjob-{stage.image} AS {name}\nCMD ["stage", "{name}", "/etc/lessjob/job.json"]\n'
        for name, stage in STAGES.items()
    )
    return text[: text.index(_TARGETS)] + _TARGETS + "".join(targets)


def generated(root: Path) -> dict[str, str]:
    """Each generated file's text, by its path in a checkout."""
    ranking, curation = values_schema(Job), values_schema(Curation)
    schemas = {
        "charts/ranking.schema.json": ranking,
        "charts/curate/values.schema.json": curation,
        "charts/pipeline/values.schema.json": _pipeline_schema(ranking, curation),
    }
    header = f"# The job model's defaults and its rules for secrets, as templates need them. {_WRITTEN}\n"
    library_values = {"defaults": _defaults(), "secretRules": secrets.HELM_RULES}
    return {
        **{path: json.dumps(schema, indent=1, ensure_ascii=False) + "\n" for path, schema in schemas.items()},
        **{f"charts/{name}/{path}": text for name in STAGES for path, text in _chart(STAGES[name]).items()},
        "charts/lessjob/values.yaml": header + yaml.safe_dump(library_values, sort_keys=False, width=1000),
        "images/Dockerfile": _dockerfile((root / "images/Dockerfile").read_text(encoding="utf-8")),
    }


def links() -> dict[str, str]:
    """What each stage's chart shares with the others: the path of each link, and where it leads."""
    shared = {"values.schema.json": "../ranking.schema.json", "charts/lessjob": "../../lessjob"}
    return {f"charts/{name}/{path}": target for name in STAGES for path, target in shared.items()}
