"""Send one request to a provider, once. Retries and limits belong to the caller."""

import functools
import os
import re
import socket
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from lessjob.curation.context import decode
from lessjob.curation.llm.failures import CallFailure
from lessjob.curation.llm.protocols import PROTOCOLS, Call, Reply, refusal
from lessjob.errors import JobError
from lessjob.job.roles import Role
from lessjob.redaction import get_environment_secrets, redact_values

_OPENAI_ACCOUNT = {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"}
_certificates = functools.cache(httpx2.create_ssl_context)  # they are slow to load


class Transport:
    def __init__(self, role: Role, timeout: float) -> None:
        self.role, self.wire, self._key = role, PROTOCOLS[role.protocol], _read_key(role)
        # Only secrets that a request carries can be echoed, and removing others could alter a reply.
        self._secrets = {self._key, *get_environment_secrets("(?i)_(CUSTOM_HEADERS|PROXY)$")}
        headers = _vendors_headers(role) | self.wire.headers
        if self._key and role.protocol == "anthropic":
            headers["x-api-key"] = self._key
        elif self._key:
            headers["authorization"] = f"Bearer {self._key}"
        self._client = httpx2.AsyncClient(
            base_url=role.endpoint,
            headers=headers,
            timeout=httpx2.Timeout(timeout, connect=min(timeout, 10)),
            limits=httpx2.Limits(max_connections=None),  # the limiter bounds them
            verify=_certificates(),
            follow_redirects=False,  # one could carry the key and the prompt to another host
        )
        self.close = self._client.aclose

    async def send(self, call: Call) -> tuple[Reply, str]:
        """The reply and the body that it came in, or a CallFailure. Neither holds the key."""
        self._client.cookies.clear()  # a load balancer's would tie every request to one replica
        try:
            body = self.wire.body(call)
            response = await self._client.post(self.wire.path, json=body, extensions={"trace": _keep_alive})
        except (httpx2.HTTPError, OSError) as error:
            raise CallFailure(redact_values(f"no reply: {error!r}", self._secrets), passing=True) from None
        raw = redact_values(response.text, self._secrets)
        try:
            return self._read(200 if response.is_success else response.status_code, raw, call), raw
        except CallFailure as failure:
            failure.retry_after = _retry_after(response.headers)
            raise

    def _read(self, status: int, raw: str, call: Call) -> Reply:
        """The reply in a response, or the CallFailure that the response amounts to."""
        try:
            body = decode(raw)
        except ValueError:
            body = None
        error = body.get("error") if isinstance(body, dict) else None
        try:
            if error or status != 200:
                return refusal(status, error if isinstance(error, dict) else {"raw": raw}, body, call)
            return self.wire.reply(body, call)
        except (LookupError, TypeError, AttributeError, ValueError):
            raise CallFailure(
                f"not a reply in the {self.role.protocol} protocol: {raw}", passing=True
            ) from None


def _vendors_headers(role: Role) -> dict[str, str]:
    """Those that a vendor's SDK takes from the environment. They are for that vendor's own address only."""
    if not role.at_own_service or role.protocol == "openrouter":
        return {}
    account = _OPENAI_ACCOUNT if role.protocol == "openai" else {}
    headers = {name: os.environ[variable] for name, variable in account.items() if variable in os.environ}
    custom = os.environ.get(f"{role.protocol.upper()}_CUSTOM_HEADERS", "")
    return headers | {name.strip().lower(): text.strip() for name, text in re.findall(r"(.+?):(.*)", custom)}


async def _keep_alive(event: str, details: Mapping[str, Any]) -> None:
    """Have each new connection probed while it is idle, or a NAT may drop it while the model thinks."""
    if event == "connection.connect_tcp.complete":
        connection = details["return_value"].get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, "TCP_KEEPIDLE", 0x10), 60)  # 0x10 on macOS


def _read_key(role: Role) -> str:
    if not role.key_variable:
        return ""
    key = os.environ.get(role.key_variable, "").strip()
    if not key:
        # keyEnv is not quoted: people paste the key itself there.
        variable = "the variable that keyEnv names" if role.key_env else role.key_variable
        raise JobError(f"{role.name} needs a key. Set {variable} in the environment.")
    if not (key.isascii() and key.isprintable()):
        raise JobError(f"{role.key_variable} holds a character that no key has. Copy the key again.")
    return key


def _retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a server asks us to wait, in any of the three ways to say it."""
    with suppress(KeyError, ValueError):
        return float(headers["retry-after-ms"]) / 1000
    with suppress(KeyError, ValueError):
        return float(headers["retry-after"])
    with suppress(KeyError, ValueError):
        return parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time()
    return None
