"""The boto3 client behind every S3 store, which waits out the faults that may pass."""

from __future__ import annotations

import functools
import io
import re
import time
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import boto3
import urllib3
from botocore import exceptions
from botocore.config import Config

from lessjob.errors import StoreError, one_line
from lessjob.redaction import redact_secrets
from lessjob.store.outages import BUCKET, CERTIFICATE_ERROR, Fault, Service

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_READ_SECONDS = 30
# These come with status 400: a request was slow, was damaged on its way, or met a busy KMS or STS.
_PASSING = {
    *("RequestTimeout", "IncompleteBody", "BadDigest", "XAmzContentSHA256Mismatch", "IDPCommunicationError"),
    *("ThrottlingException", "KMS.ThrottlingException", "KMS.KMSInternalException"),
}
_UNREACHABLE = (
    exceptions.EndpointConnectionError,
    exceptions.ConnectTimeoutError,
    exceptions.ProxyConnectionError,
    exceptions.SSLError,
)
TRANSPORT = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


def status_of(reply: Any) -> int:
    return int(reply.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))


def code_of(reply: Any) -> str:
    """S3's name for an error. botocore puts the status there if the reply had none."""
    return str(reply.get("Error", {}).get("Code") or status_of(reply))


def reason_of(reply: Any) -> str:
    message = " ".join(redact_secrets(str(reply.get("Error", {}).get("Message") or "")).split())[:800]
    return f"{code_of(reply)}: {message}".rstrip(":. ")


def fault_in(reply: Any, operation: str) -> Fault | None:
    """The reply's error, if it may pass. 409 is a rival write in flight."""
    status, code = status_of(reply), code_of(reply)
    if status in (408, 409, 429) or (status >= 500 and status != 501) or code in _PASSING:
        return Fault(reason_of(reply))
    if status == 404 and operation != "HeadObject" and not code.startswith("NoSuch"):
        # A proxy that has lost its S3 server says so. It must never be read as a missing object.
        return Fault(f"a reply that isn't S3's, {reason_of(reply)}", unreachable=True)
    return None


def _read_at_once(request: Any, **_: Any) -> None:
    """A download that is cut short is then one more failed attempt, and no part of it reaches a reader."""
    request.stream_output = False


def _retry(
    service: Service, *, response: Any, caught_exception: Exception | None, operation: Any, **call: Any
) -> int | None:
    """botocore asks this after each attempt. Its own retries have a quota that a few threads use up."""
    error = caught_exception
    if not error and operation.name == "GetObject" and status_of(response[1]) < 300:
        response[1]["Body"] = io.BytesIO(response[0].content)
        error = _shortfall(response[1], len(response[0].content))
    if error:
        fault = _fault_of(error)
    elif not (fault := fault_in(response[1], operation.name)) and code_of(response[1]) != "404":
        service.answered()
    context = call["request_dict"]["context"]
    if fault and service.wait(fault, context.setdefault("failed_at", time.time() - fault.waited)):
        return 0  # seconds: the pause was made above, where it can be interrupted
    if error:
        raise error
    return None


def _shortfall(reply: Any, size: int) -> Exception | None:
    """A proxy may drop Content-Length, and then only the range shows that a body was cut short."""
    span = re.match(r"bytes (\d+)-(\d+)", reply.get("ContentRange", ""))
    if span and size < (expected := int(span[2]) - int(span[1]) + 1):
        return exceptions.IncompleteReadError(actual_bytes=size, expected_bytes=expected)
    return None


def _fault_of(error: Exception) -> Fault | None:
    if isinstance(error, exceptions.ClientError):
        return fault_in(error.response, error.operation_name)
    if isinstance(error, exceptions.CredentialRetrievalError):  # which a user who isn't logged in gets too
        return Fault(one_line(error), unreachable=True)
    if not isinstance(error, TRANSPORT) or CERTIFICATE_ERROR in str(error):
        return None
    cause = one_line(error).partition(': "http')[0]  # the request's URL differs from one to the next
    waited = _READ_SECONDS if isinstance(error, exceptions.ReadTimeoutError) else 0
    return Fault(cause, isinstance(error, _UNREACHABLE), waited=waited)


def _resolve_endpoint(session: boto3.Session) -> str:
    """Return the S3 endpoint URL that the environment or the AWS config file sets."""
    try:
        endpoint = session.client("s3").meta.endpoint_url
        _ = urlsplit(endpoint).port  # botocore doesn't validate it until the first request
    except ValueError as error:
        if isinstance(error, exceptions.BotoCoreError):
            raise
        # The exception may quote part of a password.
        raise StoreError(
            "The S3 endpoint is not a valid URL. Set AWS_ENDPOINT_URL to http://HOST:PORT or https://HOST, "
            "and give the credentials in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        ) from None
    return endpoint


@functools.cache
def client_for(_environment: tuple[tuple[str, str], ...]) -> S3Client:
    """Kept for as long as the AWS_* settings are."""
    session, issuer = boto3.Session(), Service("the issuer of credentials")

    def renew(**_: Any) -> None:
        """botocore does this as it signs a request, outside of its retries."""
        issuer.ask(lambda: (keys := session.get_credentials()) and keys.get_frozen_credentials(), _fault_of)

    renew()
    endpoint = _resolve_endpoint(session)
    # Many S3-compatible stores reject boto3's default checksums. Manifests carry our own, for reading.
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 1},
        connect_timeout=10,
        read_timeout=_READ_SECONDS,
        max_pool_connections=64,
        request_checksum_calculation="when_supported"
        if endpoint.endswith(".amazonaws.com")
        else "when_required",
        response_checksum_validation="when_required",
    )
    # botocore ignores credentials in an endpoint URL, but quotes them in its exceptions.
    public_endpoint = re.sub(r"://[^/]*@", "://", endpoint)
    endpoint_override = public_endpoint if public_endpoint != endpoint else None
    client = session.client("s3", config=config, endpoint_url=endpoint_override)
    client.meta.events.register("before-sign.s3", renew)
    client.meta.events.register("before-send.s3.GetObject", _read_at_once)
    retry: Any = functools.partial(_retry, Service(BUCKET, public_endpoint))  # the stubs require None
    client.meta.events.register_last("needs-retry.s3", retry)
    return client
