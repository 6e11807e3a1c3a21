"""A store under an S3 prefix. Credentials, region and endpoint come from boto3's default chain."""

from __future__ import annotations

import functools
import os
import re
import secrets
import threading
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any, BinaryIO

from boto3.exceptions import Boto3Error
from boto3.s3.transfer import TransferConfig
from botocore import exceptions
from botocore.parsers import ResponseParserError

from lessjob.errors import LessjobError, OutageError, StoreError, one_line
from lessjob.log import log
from lessjob.redaction import URL_CREDENTIALS_PATTERN
from lessjob.store.base import PROBE, PROBE_KEY, Entry, Sink, Store, ahead
from lessjob.store.manifest import fingerprint
from lessjob.store.outages import CERTIFICATE_ERROR
from lessjob.store.s3client import TRANSPORT, client_for, code_of, fault_in, reason_of, status_of

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_UPLOAD = TransferConfig(
    multipart_threshold=64 << 20, multipart_chunksize=32 << 20, preferred_transfer_client="classic"
)
_AT_ONCE = 96 << 20  # more than a chunk of features
_PART, _PARTS_IN_FLIGHT = 16 << 20, 10
_UPLOAD_ATTEMPTS = 10
_RACERS, _RACES, _RERUNS = 8, 3, 10
# So that a browser shows these, where it would otherwise download them.
_CONTENT_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".json": "application/json",
    ".jsonl": "text/plain; charset=utf-8",
    ".txt": "text/plain; charset=utf-8",
}

_BAD_KEYS = {"InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidClientTokenId"}
_EXPIRED = {"ExpiredToken", "TokenRefreshRequired"}
_ACTIONS = {
    "ListObjectsV2": "s3:ListBucket",
    "GetObject": "s3:GetObject",
    "HeadObject": "s3:GetObject",
    "DeleteObject": "s3:DeleteObject",
    "AbortMultipartUpload": "s3:AbortMultipartUpload",
}  # any other operation writes
_MISCONFIGURED = (
    exceptions.NoCredentialsError,
    exceptions.PartialCredentialsError,
    exceptions.ProfileNotFound,
    exceptions.ParamValidationError,
    exceptions.ConfigParseError,
    exceptions.InvalidConfigError,
    exceptions.InvalidRegionError,
)


class S3Store(Store):
    def __init__(self, location: str) -> None:
        if re.search(URL_CREDENTIALS_PATTERN, location):
            raise StoreError(
                f"{location} contains credentials. Give them in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
            )
        self.location = location.rstrip("/")
        self.bucket, _, prefix = self.location.removeprefix("s3://").partition("/")
        self.prefix = f"{prefix}/" if prefix else ""

    @functools.cached_property
    def client(self) -> S3Client:
        with self._errors(""):
            return client_for(
                tuple(sorted(item for item in os.environ.items() if item[0].startswith("AWS_")))
            )

    def get(self, key: str) -> bytes:
        """In one request unless it is very large, which is twice as fast and takes half of the memory."""
        return b"".join(self._parts(key, _AT_ONCE))

    def download(self, key: str, sink: Sink) -> None:
        with closing(self._parts(key, _PART)) as parts:
            for part in parts:
                sink.write(part)

    def _parts(self, key: str, first_size: int) -> Generator[bytes, None, None]:
        """An object's bytes, in order. boto3's own download into a stream deadlocks past ten parts."""

        def ask(start: int, size: int, **condition: Any) -> Any:
            span = f"bytes={start}-{start + size - 1}"
            return self.client.get_object(Bucket=self.bucket, Key=self.prefix + key, Range=span, **condition)

        with self._errors(key):
            try:
                first = ask(0, first_size)
            except exceptions.ClientError as error:
                if status_of(error.response) == 416:  # an empty object
                    return
                raise
            # A server that ignores ranges has sent it all.
            size = int(first.get("ContentRange", "0").rpartition("/")[2])
            yield first.pop("Body").read()
            part = functools.partial(ask, size=_PART, IfMatch=first.get("ETag"))
            for reply in ahead(part, range(first_size, size, _PART), _PARTS_IN_FLIGHT):
                yield reply["Body"].read()

    def upload(self, key: str, source: BinaryIO) -> None:
        kind = _CONTENT_TYPES.get(PurePosixPath(key).suffix, "application/octet-stream")
        start = source.tell()
        for attempts_left in reversed(range(_UPLOAD_ATTEMPTS)):
            try:
                with self._errors(key):
                    self.client.upload_fileobj(
                        source, self.bucket, self.prefix + key, {"ContentType": kind}, Config=_UPLOAD
                    )
                return
            except FileNotFoundError as error:
                # The reply to an upload's last request was lost, so the retry found no such upload.
                if not attempts_left:
                    raise LessjobError(f"{self.url(key)}: the server keeps losing its upload.") from error
                source.seek(start)

    def create(self, key: str, data: bytes) -> bool:
        return self._put_if_absent(key, data) or self.get(key) == data  # a retry may meet its own write

    def stat(self, key: str) -> Entry:
        head = self._head(key)
        return Entry(key, head["ContentLength"], head["ETag"])

    def delete(self, key: str) -> None:
        with suppress(FileNotFoundError), self._errors(key):
            self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)

    def list(self, folder: str = "") -> list[Entry]:
        prefix = f"{self.prefix}{folder.rstrip('/')}/" if folder else self.prefix
        with self._errors(folder):
            pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.bucket, Prefix=prefix)
            return sorted(
                Entry(item["Key"].removeprefix(self.prefix), item["Size"], item["ETag"])
                for page in pages
                for item in page.get("Contents", [])
                if not item["Key"].endswith("/")  # consoles make these to stand for folders
            )

    def probe(self) -> None:
        """Also have writers race, the first time that a store is used on a server."""
        super().probe()
        server = {"raced-on": fingerprint([self.client.meta.endpoint_url, self.bucket])[:16]}
        if not server.items() <= self._head(PROBE_KEY)["Metadata"].items():
            if self._loses_one_of(_RACES):
                flaw = self.unsafe("lets two writers create one key at the same moment")
                if self._loses_one_of(_RERUNS):
                    raise flaw
                log.warning(str(flaw))  # as rare a slip as a mock server's, which no probe finds reliably
            with self._errors(PROBE_KEY):
                key = self.prefix + PROBE_KEY
                self.client.put_object(Bucket=self.bucket, Key=key, Body=PROBE, Metadata=server)

    def _loses_one_of(self, races: int) -> bool:
        return any(self._race() > 1 for _ in range(races))

    def _race(self) -> int:
        """How many writers of one new key are told that they made it."""
        key, line = f"{PROBE_KEY}-race-{secrets.token_hex(6)}", threading.Barrier(_RACERS)

        def write(racer: int) -> bool:
            line.wait()
            return self._put_if_absent(key, bytes([racer]))

        with ThreadPoolExecutor(_RACERS) as pool:
            winners = sum(pool.map(write, range(_RACERS)))
        with self._errors(key):
            self.client.delete_object(Bucket=self.bucket, Key=self.prefix + key)
        return winners

    def _put_if_absent(self, key: str, data: bytes) -> bool:
        with self._errors(key):
            try:
                self.client.put_object(Bucket=self.bucket, Key=self.prefix + key, Body=data, IfNoneMatch="*")
            except exceptions.ClientError as error:
                if status_of(error.response) == 412:
                    return False
                raise
        return True

    def _head(self, key: str) -> Any:
        where: Any = {"Bucket": self.bucket, "Key": self.prefix + key}
        with self._errors(key):
            try:
                return self.client.head_object(**where)
            except exceptions.ClientError as error:
                if fault_in(error.response, "HeadObject"):
                    raise
                # A HEAD's error has no body to tell a missing key from a missing bucket, or to give a reason.
                try:
                    self.client.get_object(**where, Range="bytes=0-0")
                except exceptions.ClientError as reasoned:
                    if status_of(reasoned.response) != 416:  # an empty object
                        raise
                return self.client.head_object(**where)

    @contextmanager
    def _errors(self, key: str) -> Iterator[None]:
        """Turn boto's errors into ours."""
        url = self.url(key) if key else self.location
        try:
            yield
        except exceptions.ClientError as error:
            raise self._translate(error, url) from error
        except _MISCONFIGURED as error:
            raise StoreError(
                f"{url}: {one_line(error)}. Check the location and the AWS_* settings."
            ) from error
        except (*TRANSPORT, exceptions.BotoCoreError, Boto3Error, ResponseParserError) as error:
            if CERTIFICATE_ERROR in str(error):
                raise StoreError(
                    f"{url}: {one_line(error)}. Check the endpoint, or set AWS_CA_BUNDLE."
                ) from error
            raise _away(url, one_line(error)) from error

    def _translate(self, error: exceptions.ClientError, url: str) -> Exception:
        code, reason, status = code_of(error.response), reason_of(error.response), status_of(error.response)
        if fault_in(error.response, error.operation_name):
            return _away(url, reason)
        if code == "NoSuchBucket":
            return StoreError(f"{url}: there is no bucket {self.bucket}. Create it, or correct the location.")
        if status == 404:
            return FileNotFoundError(url)
        if status == 412:
            return LessjobError(f"{url} changed while it was being read. Run again.")
        if code in _EXPIRED:  # a new pod reads its Secret anew
            return LessjobError(f"{url}: the credentials have expired ({reason}). Renew them, and run again.")
        if code in _BAD_KEYS:
            return StoreError(f"{url}: the credentials were rejected ({reason}). Check the AWS_* settings.")
        if not error.operation_name.startswith("AssumeRole") and status in (401, 403):
            action = _ACTIONS.get(error.operation_name, "s3:PutObject")
            return StoreError(
                f"{url}: access denied for {action} ({reason}). A store needs s3:ListBucket, s3:GetObject, "
                "s3:PutObject and s3:DeleteObject and, under a KMS key, kms:GenerateDataKey and kms:Decrypt."
            )
        return StoreError(f"{url}: {error.operation_name} was refused ({reason}).")


def _away(url: str, cause: str) -> OutageError:
    return OutageError(
        f"{url}: {cause.rstrip('.')}. Check the endpoint, then run again. Committed work is safe."
    )
