"""Which rows to take from a ranking, for `select` and each arm of `evaluate`."""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from lessjob.job.base import Section, Whole, one_of
from lessjob.scoring import METHODS

Method = Annotated[str, Field(json_schema_extra={"enum": [*METHODS]}), one_of(METHODS, "method")]

EVERY_TRAIT = "*"

# Helm prints a million as 1e+06. 1.0 is left out: it could mean one row, or all of them.
_COUNT = re.compile(r"\d{1,12}|\d{2,12}\.0|\d{1,3}([,_]\d{3}){1,3}|\d(\.\d+)?e\+?0?\d")
_PERCENTAGE = re.compile(r"(\d{1,3}(\.\d{0,12})?|\.\d{1,12})\s*%")


def _amount(value: Any) -> int | str:
    """A count, or a percentage in its one spelling."""
    text = str(value).strip()
    if _COUNT.fullmatch(text):
        return int(Decimal(text.replace(",", "")))
    if (match := _PERCENTAGE.fullmatch(text)) and Decimal(match[1]) <= 100:
        return f"{Decimal(match[1]).normalize():f}%"
    raise ValueError(f"{text!r} is neither a number of rows, such as 200, nor a share up to 100%, such as 5%")


def _size(value: Any) -> int | str:
    if (size := _amount(value)) in (0, "0%"):
        raise ValueError("must be more than 0")
    return size


def _quota(value: Any) -> str:
    least, _, most = str(value).strip().rpartition("..")
    if not least and not most:
        raise ValueError("give a limit such as 50 or 25%, or a range such as 10..50 or 10%..")
    return f"{_amount(least or 0)}..{_amount(most or '100%')}"


def count_of(amount: int | str, whole: int) -> int:
    """A count as it is, or a percentage of `whole`, rounded down."""
    text = str(amount)
    return int(Decimal(text[:-1]) * whole // 100) if text.endswith("%") else int(text)


def bounds_of(quota: str, whole: int) -> tuple[int, int]:
    least, _, most = quota.partition("..")
    return count_of(least, whole), count_of(most, whole)


Size = Annotated[int | str, BeforeValidator(_size, json_schema_input_type=int | str)]
Quota = Annotated[str, BeforeValidator(_quota, json_schema_input_type=int | str)]


class Selector(Section):
    method: Method | None = None
    """Whose scores to use. By default the job's `method`."""
    rule: Annotated[str, Field(min_length=1)] = "balanced"
    """`balanced`, `max`, `mean`, `min` or a subtask's name; `subtask:max` for a subtask named like a rule."""
    bottom: bool = False
    """Take the rows that the rule ranks last."""
    quotas: dict[str, Quota] = Field(default_factory=dict)
    """For a trait, or `*` for every other: the most rows (`50`, `25%`) or a range (`10..50`, `10%..`)."""


class Choice(Selector):
    """Everything that decides a selection."""

    top: Size
    random: Whole | None = None  # the number of a random draw, to take in place of the ranking's rows
    exclude: bool = False  # the rows are taken in order to be left out
    skip_warmup: bool = False
    keep_duplicates: bool = False
