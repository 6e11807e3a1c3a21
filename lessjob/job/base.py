"""The conventions that every job file follows."""

import os
import re
from collections.abc import Collection
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo
from pydantic.alias_generators import to_camel


class Section(BaseModel):
    """A part of a job file: camelCase keys, and no unknown ones."""

    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
        defer_build=True,
        hide_input_in_errors=True,  # a notebook prints the chained ValidationError
    )


def is_remote(location: str) -> bool:
    return "://" in location


def resolve(location: str, info: ValidationInfo) -> str:
    """Make a path absolute, from the job file's folder. URLs stay as they are."""
    if not location.strip():
        raise ValueError("is empty")
    if is_remote(location):
        if not re.match(r"(s3|hf)://[^/]", location):
            raise ValueError(f"{location} is not a path, s3://bucket/key or hf://datasets/owner/name/file")
        return location
    folder = info.context["folder"] if info.context else Path.cwd()
    return os.path.normpath(folder / os.path.expanduser(location))  # noqa: PTH111 (Path's raises on ~$x.csv)


def _writable(location: str) -> str:
    if location.startswith("hf://"):
        raise ValueError("must be a folder or s3://bucket/prefix")
    return location.rstrip("/")


def _number(value: Any) -> Any:
    """Reads every spelling of a number that YAML and Helm pass on."""
    if isinstance(value, bool):
        raise ValueError("must be a number")
    # YAML 1.1 reads 2e-05 as text, and Helm prints a million as 1e+06.
    if isinstance(value, str) and re.fullmatch(r"[\d.]+[eE][-+]?\d+", value):
        return float(value)
    return value


def one_of(names: Collection[str], what: str) -> AfterValidator:
    """Refuses any other name. For a list that is no part of the job model, such as that of the methods."""

    def check(name: str) -> str:
        if name not in names:
            raise ValueError(f"there is no {what} named {name!r}; choose from {', '.join(names)}")
        return name

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | dict) else [value]


ONE_OR_MORE = BeforeValidator(_listed, json_schema_input_type=str | list[str])


# A bound goes before the validator in these, or it would be left out of the JSON schema.
Whole = Annotated[int, Field(ge=0), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1), BeforeValidator(_number)]
Epochs = Annotated[int, Field(ge=1, le=1000), BeforeValidator(_number)]
Number = Annotated[float, Field(ge=0), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0), BeforeValidator(_number)]

Name = Annotated[str, Field(min_length=1, max_length=100)]
Location = Annotated[str, AfterValidator(resolve)]
StoreLocation = Annotated[Location, AfterValidator(_writable)]
Files = Annotated[list[Location], Field(min_length=1), ONE_OR_MORE]
