"""Read and write a job file, apply `--set`, and put what is wrong with it in one line."""

import difflib
import functools
import json
import re
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from lessjob.errors import JobError, one_line
from lessjob.job.secrets import check_no_secrets

MAX_BYTES, MAX_VALUES, MAX_NESTING = 1 << 20, 100_000, 50
_TOO_DEEP = f"it is nested more than {MAX_NESTING} deep, or has an alias to itself"
_FAULTS_SHOWN = 10
_TAKES_NULL = re.compile(r"(models\.\w+|benchmark\.verifier)\.effort")  # in a curation file: send no effort
HELM_KEYS = ("global", "lessjob")  # Helm adds these to the values: its own, and the library chart's

Model = TypeVar("Model", bound=BaseModel)


def _bounded(root: Any) -> Any:
    """Refuse values, or YAML's nodes, that are too many or too deep. An alias counts at each use."""
    level, count = [root], 0
    for _ in range(MAX_NESTING):
        inner: list[Any] = []
        for item in level:
            value = item.value if isinstance(item, yaml.Node) else item
            if isinstance(item, yaml.MappingNode):
                value = [node for pair in value for node in pair]
            inner += value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
            if count + len(inner) > MAX_VALUES:
                raise JobError(
                    f"it has more than {MAX_VALUES:,} keys and values, counting each use of an alias"
                )
        if not (level := inner):
            return root
        count += len(level)
    raise JobError(_TOO_DEEP)


class _Loader(yaml.SafeLoader):
    """YAML as Helm reads it, except that a repeated key is an error."""

    def construct_document(self, node: yaml.Node) -> Any:
        return super().construct_document(_bounded(node))

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    raise yaml.MarkedYAMLError(None, None, f"{key.value} is given twice", key.start_mark)
                seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)


class _Dumper(yaml.SafeDumper):
    """Quotes all but plain words, since Helm would take the text `n` for a boolean and `1e3` for a number."""

    def represent_str(self, data: str) -> yaml.ScalarNode:
        plain = re.fullmatch(r"(?![YyNn]$)[A-Za-z][\w./:+-]*", data)
        return self.represent_scalar("tag:yaml.org,2002:str", data, style=None if plain else '"')


_Dumper.add_representer(str, _Dumper.represent_str)


def yaml_text(values: Mapping[str, Any]) -> str:
    """A file that Helm and lessjob both read as exactly `values`."""
    return yaml.dump(dict(values), Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def load(model: type[Model], path: Path, overrides: Sequence[str] = ()) -> Model:
    """The YAML or JSON file at `path`, with `dotted.key=value` overrides."""
    return parse(model, read(path), overrides, source=str(path), folder=path.absolute().parent)


def read(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise JobError("a job file is at most 1 MiB")
        values = _bounded(json.loads(content)) if path.suffix == ".json" else yaml.load(content, _Loader)
    except (JobError, RecursionError) as error:
        why = error if isinstance(error, JobError) else _TOO_DEEP
        raise JobError(f"{path}: {why}. Is this a job file?") from error
    except OSError as error:
        raise JobError(f"{path}: can't read the job file: {error.strerror}.") from error
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        pasted = " The file has no-break spaces; make them plain ones." if "\xa0".encode() in content else ""
        # An unquoted password that starts with * or ! is read as an alias or a tag, which `error` quotes.
        problem = re.sub(r"(alias|tag|handle) ['\"].*", r"\1; put the value in quotes", str(error.problem))
        raise JobError(f"{path}:{line}: not valid YAML: {problem}.{pasted}") from None
    except (yaml.YAMLError, ValueError) as error:
        raise JobError(f"{path}: not a UTF-8 job file: {one_line(error)}") from error
    if not isinstance(values, dict):
        raise JobError(f"{path}: should be a mapping, with lines such as `key: value`.")
    check_no_secrets(values, source=str(path))
    return values


def parse(
    model: type[Model], values: dict[str, Any], overrides: Sequence[str] = (), *, source: str, folder: Path
) -> Model:
    values = overridden({key: value for key, value in values.items() if key not in HELM_KEYS}, overrides)
    try:
        return model.model_validate(_without_nulls(values), context={"folder": folder})
    except ValidationError as error:
        faults = dict.fromkeys(_explain(model, fault)[:1000] for fault in error.errors()[:_FAULTS_SHOWN])
        more = f"; and {hidden:,} more" if (hidden := error.error_count() - _FAULTS_SHOWN) > 0 else ""
        raise JobError(f"{source}: {'; '.join(faults)}{more}") from error


def overridden(values: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """With each `dotted.key=value` applied."""
    return functools.reduce(_override, overrides, values)


def with_value(values: Any, key: str, value: Any) -> dict[str, Any]:
    """A copy with `value` at a dotted key."""

    def replace(section: Any, path: list[str]) -> dict[str, Any]:
        if not isinstance(section, dict | None):
            raise JobError(f"--set {key}: {path[0]} is not inside a mapping. Set the whole value.")
        section = section or {}
        return {**section, path[0]: replace(section.get(path[0]), path[1:]) if path[1:] else value}

    return replace(values, key.split("."))


def _override(values: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not key or not equals:
        prefix = re.split(r"[^\w.]", override)[0]  # the rest may be a secret
        raise JobError(f"--set {prefix}: write it as dotted.key=value.")
    try:
        value = yaml.load(text, _Loader) if text.startswith(("[", "{", '"', "'")) else _scalar(text)
    except (yaml.YAMLError, JobError, RecursionError, ValueError):
        raise JobError(f"--set {key}: the value is not valid YAML. Put text in quotes.") from None
    check_no_secrets(with_value({}, key, value), source="--set")
    return with_value(values, key, value)


def _scalar(text: str) -> Any:
    """A number, boolean or null if `text` spells one; otherwise the text, `#` and `:` included."""
    loader = _Loader("")
    tag = loader.resolve(yaml.ScalarNode, text, (True, False))  # type: ignore[no-untyped-call]
    return loader.construct_object(yaml.ScalarNode(tag, text))


def _without_nulls(value: Any, path: str = "") -> Any:
    """As in Helm, a key set to null is a key left out, unless null means something there."""
    if not isinstance(value, dict):
        return value
    return {
        key: _without_nulls(item, f"{path}{key}.")
        for key, item in value.items()
        if item is not None or _TAKES_NULL.fullmatch(f"{path}{key}")
    }


def _explain(model: type[BaseModel], fault: ErrorDetails) -> str:
    # pydantic adds steps of its own, such as `[key]` and `function-before[...]`, for the branches it tried.
    typed = len(fault["loc"]) - 1 if fault["type"] == "extra_forbidden" else None
    path = [str(part) for n, part in enumerate(fault["loc"]) if n == typed or "[" not in str(part)]
    key = ".".join(path)
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key}{_suggestion(model, path)}"
    if fault["type"] == "missing":
        return f"{key} is required"
    if fault["type"] == "string_type" and isinstance(fault["input"], bool):
        return f"{key}: YAML reads words such as no and on as booleans; put it in quotes"
    if fault["type"] == "model_type":
        return f"{key}: should be a mapping with keys such as {', '.join(_keys_at(model, path)[:3])}"
    message = fault["msg"].removeprefix("Value error, ").removeprefix("Input ")
    return f"{key}: {message}" if key else message


def _suggestion(model: type[BaseModel], path: list[str]) -> str:
    """What may have been meant by an unknown key."""
    *parents, typed = path
    known = _keys_at(model, parents)
    by_spelling = {key.lower(): key for key in known}
    if close := difflib.get_close_matches(typed.lower().replace("_", ""), by_spelling, n=1):
        return f" (did you mean {by_spelling[close[0]]}?)"
    for section in known:
        if typed in _keys_at(model, [*parents, section]):
            return f" (did you mean {section}.{typed}?)"
    return f" (known here: {', '.join(known)})"


def _keys_at(model: type[BaseModel], path: list[str]) -> list[str]:
    for part in path:
        fields = {field.alias or name: field for name, field in model.model_fields.items()}
        if part in fields:  # otherwise it is a list index or a name that the user chose
            inner = next(sections_in(fields[part].annotation), None)
            if inner is None:
                return []
            model = inner
    return [field.alias or name for name, field in model.model_fields.items()]


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The models that a field's type mentions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)
