"""Requests to the Hugging Face Hub, which are waited for as S3's are. Its client is slow to import."""

import errno
import functools
import logging
import math
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

from lessjob.errors import FatalError, LessjobError, OutageError, one_line
from lessjob.log import log
from lessjob.redaction import redact_log_record
from lessjob.store.outages import CERTIFICATE_ERROR, HUB, Fault, Service

if TYPE_CHECKING:
    import httpx2

# Both apply to connecting and to each read, not to a whole download.
DEFAULT_TIMEOUT_SECONDS = 30  # for a request that huggingface_hub sends without a timeout
MAX_TIMEOUT_SECONDS = 300
_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")

T = TypeVar("T")

is_optional = ContextVar("is_optional", default=False)
_is_settled = ContextVar("is_settled", default=False)


class OfflineError(FatalError):
    """Something is wanted that isn't cached, and the hub may not be asked."""


class _BoundedClientFactory:
    """Wraps huggingface_hub's client factory, to bound the timeouts of the requests that `ask` causes.

    Functions such as `list_repo_tree` take no timeout, and HF_HUB_ETAG_TIMEOUT overrides the one that others
    take. The client is shared by the process, so it is unchanged while no call of `ask` is active.
    """

    lock = threading.Lock()
    active_call_count = 0  # not a ContextVar, since `snapshot_download` starts threads

    def __init__(self, create_client: "Callable[[], httpx2.Client]") -> None:
        self._create_client = create_client

    def __call__(self) -> "httpx2.Client":
        client = self._create_client()
        client.event_hooks["request"].append(self._bound_timeouts)
        return client

    @classmethod
    def _bound_timeouts(cls, request: "httpx2.Request") -> None:
        if cls.active_call_count:
            request.extensions["timeout"] = {
                phase: min(seconds, MAX_TIMEOUT_SECONDS)
                if seconds and seconds > 0
                else DEFAULT_TIMEOUT_SECONDS
                for phase, seconds in request.extensions["timeout"].items()
            }

    @classmethod
    @contextmanager
    def activate(cls) -> Iterator[None]:
        from huggingface_hub import set_client_factory
        from huggingface_hub.utils import _http

        with cls.lock:
            # A notebook may have set its own factory, for a proxy. There is no public getter.
            if not isinstance(_http._GLOBAL_CLIENT_FACTORY, cls):
                set_client_factory(cls(_http._GLOBAL_CLIENT_FACTORY))
            cls.active_call_count += 1
        try:
            yield
        finally:
            with cls.lock:
                cls.active_call_count -= 1


def normalize_timeout_variables() -> None:
    """Rewrite each HF_HUB_*_TIMEOUT as an integer. Any other value makes `import huggingface_hub` fail."""
    for name in os.environ.keys() & _TIMEOUT_VARIABLES:
        try:
            os.environ[name] = str(math.ceil(min(float(os.environ[name]), MAX_TIMEOUT_SECONDS)))
        except (ValueError, OverflowError):
            if os.environ.pop(name).strip():
                log.warning(f"{name} is not a number of seconds, so it is ignored")


@contextmanager
def _setting(variable: ContextVar[bool], value: bool) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def sparingly(optional: bool = True) -> AbstractContextManager[None]:
    """For a caller that may do without an answer. A request inside is made only once."""
    return _setting(is_optional, optional)


def settled(value: bool) -> AbstractContextManager[None]:
    """For a stage that goes by what `prepare` read. An optional request inside is not made at all."""
    return _setting(_is_settled, value)


def expect() -> None:
    """Say that the hub has answered another process, so that its address is right."""
    from huggingface_hub import constants

    _service(constants.ENDPOINT).has_answered = True


def ask(request: Callable[[], T], what: str) -> T:
    """`what` begins any error but those about a repository, which are the caller's to word."""
    from huggingface_hub import constants, errors
    from huggingface_hub.utils.tqdm import disable_progress_bars

    disable_progress_bars()
    for handler in logging.getLogger("huggingface_hub").handlers:
        handler.addFilter(redact_log_record)  # its warnings quote the request's URL
    if is_optional.get() and _is_settled.get():
        raise OutageError(f"{what}: only prepare asks the hub")
    try:
        with _BoundedClientFactory.activate():
            service = _service(constants.ENDPOINT)
            return service.ask(request, (lambda _: None) if is_optional.get() else fault_of)
    except (
        errors.RepositoryNotFoundError,
        errors.RevisionNotFoundError,
        errors.RemoteEntryNotFoundError,
        errors.HFValidationError,
        LessjobError,
    ):
        raise
    except Exception as error:
        if fault := fault_of(error):
            raise OutageError(f"{what}: the hub did not answer: {fault.cause}. Run again.") from error
        if isinstance(cause := _root(error), errors.OfflineModeIsEnabled):
            raise OfflineError(f"{what} is not in the cache, and HF_HUB_OFFLINE is set. Unset it.") from error
        if isinstance(cause, errors.HfHubHTTPError | errors.FileMetadataError):
            raise FatalError(f"{what}: the hub refused: {one_line(cause)}") from error
        if _is_full(cause) or getattr(cause, "errno", None) == errno.EFBIG:
            raise  # `filling` names the directory
        raise (FatalError if _is_misconfiguration(cause) else LessjobError)(
            f"{what}: the hub client failed with {type(cause).__name__}: {one_line(cause).rstrip('.')}. "
            "Check HF_ENDPOINT, HF_TOKEN, HF_HOME, and the proxy and certificate settings."
        ) from error


def fault_of(error: Exception) -> Fault | None:
    import httpx2
    from huggingface_hub import errors

    cause = _root(error)
    if isinstance(cause, errors.HfHubHTTPError):
        status = cause.response.status_code
        return (
            Fault(f"{status} {cause.response.reason_phrase}")
            if status in (408, 429) or (status >= 500 and status != 501)
            else None
        )
    if isinstance(cause, httpx2.UnsupportedProtocol | httpx2.LocalProtocolError):  # an invalid URL or header
        return None
    if CERTIFICATE_ERROR in str(cause) or (isinstance(cause, httpx2.ProxyError) and "407" in str(cause)):
        return None
    if isinstance(cause, httpx2.TransportError):
        unreachable = isinstance(cause, httpx2.ConnectError | httpx2.ConnectTimeout | httpx2.ProxyError)
        return Fault(one_line(cause), unreachable)
    # A download that was cut short, and the errors of Xet's transfers, have no types of their own.
    is_transfer = type(cause) in (OSError, RuntimeError, ConnectionError, TimeoutError)
    return (
        Fault(one_line(cause))
        if is_transfer and not getattr(cause, "errno", None) and not _is_full(cause)
        else None
    )


def _is_misconfiguration(error: BaseException) -> bool:
    """Return whether an error that is not transient is known to come from a URL, a token or a path."""
    import httpx2

    is_unwritable = getattr(error, "errno", None) in (errno.EACCES, errno.EROFS, errno.ENOTDIR)
    return is_unwritable or isinstance(error, httpx2.TransportError | httpx2.InvalidURL | UnicodeError)


def _is_full(error: BaseException) -> bool:
    return "No space left" in str(error) or "quota exceeded" in str(error).lower()


def _root(error: Exception) -> BaseException:
    """The client reports most failures as a file that isn't in its cache."""
    from huggingface_hub import errors

    return error.__cause__ or error if isinstance(error, errors.LocalEntryNotFoundError) else error


@functools.cache
def _service(endpoint: str) -> Service:
    return Service(HUB, endpoint)
