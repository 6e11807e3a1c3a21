"""Reject secrets in job files. A job is copied in plain text to its store, Helm's records and ConfigMaps.

charts/lessjob/templates/_secrets.tpl applies the same rules, from `HELM_RULES`, when Helm is used alone.
"""

import os
import re
from collections.abc import Iterator
from typing import Any

from lessjob.errors import JobError
from lessjob.redaction import (
    API_KEY_PATTERN,
    HARMLESS_VALUE_PATTERN,
    QUERY_SECRET_PATTERN,
    SCHEMELESS_CREDENTIALS_PATTERN,
    SECRET_VARIABLE_PATTERN,
    URL_CREDENTIALS_PATTERN,
    URL_KEY_PATTERN,
    get_environment_secrets,
)

SECRET_ADVICE = (
    "A job file is stored in plain text, so put the secret in an environment variable. For pods, run "
    "`kubectl create secret generic NAME --from-env-file=FILE`, with a line VARIABLE=value in FILE, "
    "and list NAME in kubernetes.secrets"
)
_KEY_ENV_PROBLEM = (
    "must be the name of an environment variable, such as MY_SERVER_KEY, and not the key itself"
)
_VALUE_PATTERNS = {
    "a URL with credentials": f"{URL_CREDENTIALS_PATTERN}|{QUERY_SECRET_PATTERN}",
    "an API key or a private key": API_KEY_PATTERN,
}
_IDENTIFIER_PATTERN = r"^[A-Za-z_][A-Za-z0-9_]*$"
_CONVENTIONAL_NAME_PATTERN = r"^[A-Z0-9_]+$|(?i:key|token|secret)$"
_RANDOM_TEXT_PATTERN = r"[A-Za-z0-9]{32}|\d[A-Za-z0-9]{15}|[A-Za-z0-9]{15}\d"
_MIN_COPIED_SECRET_LENGTH = 16  # a short password may equal a user name, as MinIO's default does

HELM_RULES = {
    "advice": SECRET_ADVICE,
    "values": _VALUE_PATTERNS,
    "variableName": SECRET_VARIABLE_PATTERN,
    "harmlessValue": HARMLESS_VALUE_PATTERN,
    "urlKey": URL_KEY_PATTERN,
    "schemelessCredentials": SCHEMELESS_CREDENTIALS_PATTERN,
    "keyEnv": {
        "problem": _KEY_ENV_PROBLEM,
        "identifier": _IDENTIFIER_PATTERN,
        "conventionalName": _CONVENTIONAL_NAME_PATTERN,
        "randomText": _RANDOM_TEXT_PATTERN,
    },
}


def check_no_secrets(values: dict[str, Any], *, source: str) -> None:
    """Check every key and value of a job as it was typed, before a validation error can quote one.

    Args:
        values: The content of a job file, or of one `--set` option.
        source: The start of the error message.

    Raises:
        JobError: If there is a secret. The message names its key, and never its value.
    """
    for path, text in _iterate_texts(values, ()):
        if description := _describe_secret(path, text):
            raise JobError(f"{source}: {'.'.join(path) or 'a key'} holds {description}. {SECRET_ADVICE}.")


def check_variable_name(name: str) -> str:
    """Return `name`, the value of a `keyEnv`. Raise `ValueError` if it may be a pasted key."""
    is_conventional = re.search(_CONVENTIONAL_NAME_PATTERN, name) and not re.search(
        _RANDOM_TEXT_PATTERN, name
    )
    if not re.fullmatch(_IDENTIFIER_PATTERN, name) or not (is_conventional or name in os.environ):
        raise ValueError(f"{_KEY_ENV_PROBLEM}. {SECRET_ADVICE}")
    return name


def _iterate_texts(value: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    """Yield each scalar with its path, and each mapping key with the path of its mapping."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield path, str(key)
            yield from _iterate_texts(item, (*path, str(key)))
    elif isinstance(value, list):
        for item in value:
            yield from _iterate_texts(item, path)
    elif value is not None:
        yield path, str(value)


def _describe_secret(path: tuple[str, ...], text: str) -> str | None:
    for description, pattern in _VALUE_PATTERNS.items():
        if re.search(pattern, text):
            return description
    if path and re.search(URL_KEY_PATTERN, path[-1]) and re.search(SCHEMELESS_CREDENTIALS_PATTERN, text):
        return "a URL with credentials"
    if path[:1] == ("kubernetes",) and path[-2:-1] == ("env",):
        if re.search(SECRET_VARIABLE_PATTERN, path[-1]) and not re.search(HARMLESS_VALUE_PATTERN, text):
            return "a secret, judging by its name"
        if len(text) >= _MIN_COPIED_SECRET_LENGTH and text in get_environment_secrets():
            return "the value of a secret environment variable"
    return None
