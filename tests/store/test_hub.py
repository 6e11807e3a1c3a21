"""Hub requests have bounded timeouts, and only transient errors are retried."""

import os
import threading

import httpx2
import huggingface_hub
import pytest
from huggingface_hub.utils._http import default_client_factory

from lessjob.errors import EXIT_FATAL, EXIT_RETRYABLE
from tests import tiny

COMMIT = "a" * 40


@pytest.fixture
def job_path(hub, tiny_model, tmp_path):
    """A job whose model and pool are on the loopback hub."""
    job_path = tiny.write_job(tmp_path, "acme/tiny", pool="hf://datasets/acme/rows/*.jsonl")
    hub.repos["acme/tiny"] = {COMMIT: {path.name: path.read_bytes() for path in tiny_model().iterdir()}}
    hub.repos["acme/rows"] = {COMMIT: {"pool.jsonl": (tmp_path / "pool.jsonl").read_bytes()}}
    hub.branches = {"main": COMMIT}
    return job_path


@pytest.fixture
def sent_requests():
    """Set a client factory, as a notebook may, that records the requests."""
    requests = []
    hooks = {"response": [lambda response: requests.append(response.request)]}
    huggingface_hub.set_client_factory(lambda: httpx2.Client(timeout=None, event_hooks=hooks))
    yield requests
    huggingface_hub.set_client_factory(default_client_factory)


@pytest.mark.parametrize("configured_timeout", [1_500_000_000, -1])
def test_every_request_has_a_bounded_timeout(configured_timeout, job_path, sent_requests, cli, monkeypatch):
    for name in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
        monkeypatch.setattr(huggingface_hub.constants, name, configured_timeout)
    result = cli("stage", "prepare", job_path)
    assert result.exit_code == 0, result.output
    assert {"tree", "resolve"} <= {part for request in sent_requests for part in request.url.path.split("/")}
    timeouts = {seconds for request in sent_requests for seconds in request.extensions["timeout"].values()}
    assert all(0 < seconds <= 300 for seconds in timeouts)

    huggingface_hub.model_info("acme/tiny", revision="main")  # the caller's own requests are unchanged
    assert sent_requests[-1].extensions["timeout"]["read"] is None


def test_a_listing_that_hangs_is_retried(hub, job_path, cli, monkeypatch):
    monkeypatch.setattr("lessjob.store.hub.DEFAULT_TIMEOUT_SECONDS", 0.5)
    hung_paths, test_finished = [], threading.Event()

    def hang_first_listing(request):
        if "/tree/" not in request.path or hung_paths:
            return False
        hung_paths.append(request.path)
        return test_finished.wait()

    hub.fault = hang_first_listing
    try:
        assert cli("stage", "prepare", job_path).exit_code == 0
    finally:
        test_finished.set()
    assert hub.asked.count(hung_paths[0]) >= 2


@pytest.mark.parametrize(("value", "expected"), [("2.5", "3"), ("1e12", "300"), ("", None), ("30s", None)])
def test_a_timeout_variable_is_made_valid_for_the_client(value, expected, job_file, cli, monkeypatch):
    monkeypatch.setenv("HF_HUB_DOWNLOAD_TIMEOUT", value)
    assert cli("status", job_file).exit_code == 0
    assert os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") == expected


@pytest.mark.parametrize(
    ("error", "exit_code"),
    [
        (httpx2.UnsupportedProtocol("no scheme"), EXIT_FATAL),
        (httpx2.LocalProtocolError("illegal header"), EXIT_FATAL),
        (httpx2.ConnectError("[SSL: CERTIFICATE_VERIFY_FAILED] self-signed"), EXIT_FATAL),
        (httpx2.ProxyError("407 Proxy Authentication Required"), EXIT_FATAL),
        (OverflowError("timeout is too large"), EXIT_RETRYABLE),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_non_transient_error_is_named_without_advice_to_run_again(
    error, exit_code, job_path, cli, monkeypatch
):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(httpx2.HTTPTransport, "handle_request", raise_error)
    result = cli("stage", "prepare", job_path)
    assert result.exit_code == exit_code
    assert str(error) in result.stderr and "run again" not in result.stderr.lower()


def test_a_worker_that_raises_is_reported_without_advice_to_run_again(job_file, cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("import sys; sys.modules['structlog'] = None")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)  # a broken installation
    result = cli("run", job_file)
    assert result.exit_code == EXIT_RETRYABLE
    assert "code 1" in result.stderr and "run again" not in result.stderr.lower()
