"""Recognize secrets, and remove them from text that is printed or stored.

The `*_PATTERN` constants are also rendered into the Helm charts, so they must be valid in Go's RE2 syntax.
"""

import base64
import functools
import html
import logging
import os
import re
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import TracebackType
from urllib.parse import unquote

REDACTED = "[key]"
MIN_SECRET_LENGTH = 8  # local servers accept keys such as "x", which occur in any text

SECRET_VARIABLE_PATTERN = (
    r"(?i)(SECRET|TOKEN|PASSWORD|PASSWD|PASSPHRASE|APIKEY|AUTHORIZATION|_HEADERS|_PWD|CONNECTION_STRING"
    r"|(^|_)(KEY|PASS|PAT|AUTH))(_?\d+)?$|BEARER_TOKEN"
)
# A flag or a file's path, which is no secret under any name. A Base64 key may start with "/", but has no ".".
HARMLESS_VALUE_PATTERN = r"^(?i:|0|1|true|false|yes|no|on|off|/[\w./-]+\.[a-z]{2,5})$"
# An unencoded password may contain "/" or "@". Digits after the colon are a port, except in an S3 location.
URL_CREDENTIALS_PATTERN = (
    r'://([^\s/:"]*:[^\s/"]*|[^\s/:",\[]*:\d*[^\d\s/",][^\s"]{0,200}|[^\s/:"]{20,})@'
    r'|s3://([^\s/:"]*:[^\s"]{0,200})@'
)
# The names of variables and job keys whose value is a URL, even if it has no scheme.
URL_KEY_PATTERN = r"(?i)PROXY|ENDPOINT|URL|REGISTRY|IMAGE"
SCHEMELESS_CREDENTIALS_PATTERN = r"^([^\s/:]+:[^\s/]\S*)@[\w.-]+(?::\d{1,5})?(?:/|$)"
QUERY_SECRET_PATTERN = (
    r'://[^\s"]{0,1000}?[?&](?i:[\w-]*(?:token|secret|password|signature|api[_-]?key)|key|sig)=([^\s&"]+)'
)
API_KEY_PATTERN = (
    r"\b(sk-(?:proj|svcacct|admin|ant|or)-[\w-]{40,}|(?:sk-|xai-|hf_|gsk_|gh[pousr]_)[A-Za-z0-9]{30,}"
    r"|AIza[\w-]{35})|\bBearer ([\w.~+/=-]{20,})|(-----BEGIN [A-Z ]*PRIVATE KEY-----[^-]*)"
)

_ESCAPE_PATTERN = r"\\u[0-9a-fA-F]{4}|\\x[0-9a-fA-F]{2}|\\[^\w\s]|%[0-9a-fA-F]{2}|&#?\w{1,16};"
_MAX_ESCAPE_DEPTH = 4  # for example, a URL in an HTML page in a JSON string in a JSON string
_MIN_ALPHABETIC_SECRET_LENGTH = 16  # a shorter password may be a dictionary word

Span = tuple[int, int]


def redact_secrets(text: str) -> str:
    """Replace the environment's secrets, credentials in URLs and known key formats with `REDACTED`."""
    text = redact_values(text, get_environment_secrets())
    for pattern in (URL_CREDENTIALS_PATTERN, QUERY_SECRET_PATTERN, API_KEY_PATTERN):
        text = _replace_spans(
            text, [match.span(match.lastindex or 0) for match in re.finditer(pattern, text)]
        )
    return text


def redact_values(text: str, secrets: Iterable[str]) -> str:
    """Replace each occurrence of `secrets` with `REDACTED`.

    Args:
        text: Any text. Outside the occurrences it is unchanged, so valid JSON stays valid.
        secrets: Each is found literally, in Base64, and under any nesting of backslash escapes,
            percent-encoding and HTML entities. Those shorter than `MIN_SECRET_LENGTH` are ignored.
    """
    variants = {
        variant
        for secret in secrets
        if len(secret) >= MIN_SECRET_LENGTH
        for variant in _list_variants(secret)
    }
    return _replace_spans(text, _find_spans(text, variants, _MAX_ESCAPE_DEPTH)) if variants else text


def get_environment_secrets(name_pattern: str = "") -> set[str]:
    """Return the keys, header values and URL passwords in the variables whose names match `name_pattern`."""
    candidates: set[str] = set()
    for name, value in os.environ.items():
        if not re.search(name_pattern, name):
            continue
        if re.search(SECRET_VARIABLE_PATTERN, name) and not re.search(HARMLESS_VALUE_PATTERN, value):
            is_header_list = name.upper().endswith("_HEADERS")
            candidates.update(
                re.findall(r"[:=].*?(\S+)\s*$", value, re.M) if is_header_list else [value.strip()]
            )
        elif "@" in value and re.search(URL_KEY_PATTERN, name):
            credentials = value.split("://", 1)[-1].rpartition("@")[0]
            candidates.update([unquote(credentials), unquote(credentials.partition(":")[2])])
    return {
        secret
        for secret in candidates
        if len(secret) >= (_MIN_ALPHABETIC_SECRET_LENGTH if secret.isalpha() else MIN_SECRET_LENGTH)
    }


def redact_log_record(record: logging.LogRecord) -> bool:
    """Redact a record of the `logging` module in place. For use as a handler's filter."""
    record.msg, record.args = redact_secrets(record.getMessage()), None
    return True


def print_redacted_traceback(
    _type: type[BaseException], error: BaseException, _: TracebackType | None
) -> None:
    """Print the traceback of `error` to stderr. For use as `sys.excepthook`."""
    sys.stderr.write(redact_secrets("".join(traceback.format_exception(error))))


@functools.lru_cache(64)
def _list_variants(secret: str) -> frozenset[str]:
    """List the forms in which `secret` can appear once the escapes around it are decoded."""
    data = secret.encode(errors="surrogatepass")
    # Form decoding turns "+" into a space, and percent-encoded UTF-8 is decoded one byte at a time.
    variants = {secret, secret.replace("+", " "), secret.replace(" ", "+"), data.decode("latin-1")}
    # Decoding the text also decodes any part of the secret that looks like an escape.
    for unescaped in (
        secret,
        secret.rstrip("\\"),
    ):  # a final backslash escapes the character after the secret
        variants |= {unescaped, _decode_escapes(unescaped), _decode_escapes(_decode_escapes(unescaped))}
    for offset in range(3):
        # The first and last characters of the encoding also depend on the adjacent bytes.
        start, end = -(-offset * 4 // 3), (offset + len(data)) * 4 // 3
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            variants.add(encode(bytes(offset) + data)[start:end].decode())
    return frozenset(variant for variant in variants if len(variant) >= MIN_SECRET_LENGTH)


def _find_spans(text: str, variants: set[str], depth: int) -> list[Span]:
    """Find `variants` in `text`, and in `text` with up to `depth` layers of escapes decoded."""
    spans = [
        match.span()
        for variant in variants
        if variant in text
        for match in re.finditer(re.escape(variant), text)
    ]
    decoded = _decode_escapes(text) if depth else text
    if decoded != text and (decoded_spans := _find_spans(decoded, variants, depth - 1)):
        offsets = list(_iterate_source_offsets(text))
        spans += [(offsets[start], offsets[end]) for start, end in decoded_spans]
    return spans


def _decode_escapes(text: str) -> str:
    return re.sub(_ESCAPE_PATTERN, lambda match: _decode_escape(match[0]), text)


def _decode_escape(escape: str) -> str:
    if escape.startswith("&"):
        return html.unescape(escape)
    return escape[1] if len(escape) == 2 else chr(int(escape.lstrip("%\\ux"), 16))


def _iterate_source_offsets(text: str) -> Iterator[int]:
    """Yield the offset in `text` of each character of `_decode_escapes(text)`, and then `len(text)`."""
    offset = 0
    for match in re.finditer(_ESCAPE_PATTERN, text):
        yield from range(offset, match.start())
        yield from range(match.start(), match.start() + len(_decode_escape(match[0])))
        offset = match.end()
    yield from range(offset, len(text) + 1)


def _replace_spans(text: str, spans: Iterable[Span]) -> str:
    """Replace each span with `REDACTED`. Overlapping spans are merged."""
    parts, offset = [], 0
    for start, end in sorted(spans):
        if start >= offset:
            parts += [text[offset:start], REDACTED]
        offset = max(offset, end)
    return "".join(parts) + text[offset:]
