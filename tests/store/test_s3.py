"""S3 as it really behaves, played by a proxy in front of the loopback server."""

import hashlib
import io
import itertools
import json
import random
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from datetime import UTC, datetime, timedelta
from unittest.mock import Mock

import pytest
from boto3.s3.transfer import TransferConfig

from lessjob import log
from lessjob.errors import CorruptError, LessjobError, OutageError, StoreError
from lessjob.store import FolderStore, open_store, outages, s3, s3client
from lessjob.store.chain import Chain, copy_file, read_chain, read_file
from lessjob.store.inputs import find
from tests import killing, loopback, tiny
from tests.store import writing


@pytest.fixture
def through(bucket, s3_endpoint, monkeypatch, hurried):
    """`through(answer)` is a store whose requests go to `answer(request, upstream)`."""
    with ExitStack() as stack:

        def connect(answer, path=""):
            url = stack.enter_context(loopback.serving(lambda request: answer(request, s3_endpoint)))
            monkeypatch.setenv("AWS_ENDPOINT_URL", url + path)
            return open_store(f"{bucket}/run")

        yield connect


def faithfully(request, upstream):
    request.reply(*request.forward(upstream))


AS_AWS = "/s3.amazonaws.com"  # the SDK, and lessjob, go by how the endpoint's URL ends


def failing_half(faults, path=""):
    """An answer that fails every other request, and counts how."""
    draw = random.Random(0)

    def unreliable(request, upstream):
        request.path = request.path.removeprefix(path)
        fault = draw.choice(["reset", "503", "cut", "lost"] + [None] * 4)
        if fault == "cut" and request.command != "GET":  # only that has a body to cut
            fault = "lost"
        faults[fault] += 1
        if fault == "503":
            return request.reply(503, loopback.s3_error("SlowDown"))
        answer = fault != "reset" and request.forward(upstream)
        return request.reset() if fault in ("reset", "lost") else request.reply(*answer, cut=fault == "cut")

    return unreliable


@pytest.mark.parametrize("path", ["", AS_AWS], ids=["elsewhere", "on AWS"])
def test_16_writers_get_through_though_half_of_all_requests_fail(through, path):
    store = through(failing_half(faults := Counter(), path), path)

    def write(writer):
        data, chain = random.Random(writer).randbytes(600_000), Chain(store, f"writer{writer}")
        chain.add("file", data)
        commit = chain.commit()
        assert read_chain(store, chain.name) == [commit]
        assert read_file(store, commit, "file") == data
        assert find(store.url(commit.files["file"].key))[0].sha256() == hashlib.sha256(data).hexdigest()

    with ThreadPoolExecutor(16) as writers:
        list(writers.map(write, range(16)))
    assert len(faults) == 5


@pytest.mark.sweep
@pytest.mark.parametrize("path", ["", AS_AWS], ids=["elsewhere", "on AWS"])
def test_a_job_of_16_writers_scores_the_same_though_half_of_all_requests_fail(through, job_file, path):
    sixteen = ("warmup.epochs=1", "features.shards=16", "saveEverySeconds=0", "methods=[whitened, infadam]")
    tiny.write_jsonl(job_file.with_name("pool.jsonl"), tiny.rows(32))
    there = (*sixteen, f"store={through(failing_half(faults := Counter(), path), path).location}")
    tiny.run_job(job_file, *there, until="warmup")
    writers = [killing.start(writing.do_one, job_file, there, "gradients", index) for index in range(16)]
    assert list(map(killing.wait, writers)) == [0] * 16
    assert tiny.score_bytes(tiny.run_job(job_file, *there)) == tiny.score_bytes(
        tiny.run_job(job_file, *sixteen)
    )
    assert 0.45 < faults[None] / faults.total() < 0.55


def test_a_bucket_that_refuses_connections_is_waited_for_and_that_is_said(
    bucket, s3_endpoint, monkeypatch, hurried
):
    monkeypatch.setattr(outages, "_QUIET_SECONDS", 0)
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 0)
    with loopback.Forwarder(("127.0.0.1", int(s3_endpoint.rpartition(":")[2]))) as door:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url := f"http://127.0.0.1:{door.port}")
        door.shut()
        with pytest.raises(OutageError, match="Could not connect"):  # it may be mistyped
            open_store(bucket).list()
        door.open()
        open_store(bucket).put("key", b"data")
        door.shut()
        with ThreadPoolExecutor(1) as reader:
            read = reader.submit(open_store(bucket).get, "key")
            while not (waits := log.current_waits()) and not read.done():
                time.sleep(0.01)
            door.open()
    assert [wait.message for wait in waits] == [
        f"waiting for the bucket at {url}: Could not connect to the endpoint URL"
    ]
    assert (read.result(), log.current_waits()) == (b"data", [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_command_that_is_waiting_can_be_ended(through, number):
    failing = threading.Event()

    def listing_only(request, _):
        if "list-type" in request.path:
            return request.reply(
                200,
                b"<ListBucketResult><Contents><Key>run/commits/job/000000.json</Key><Size>1</Size><ETag>a</ETag></Contents></ListBucketResult>",
            )
        failing.set()
        return request.reply(503)

    command = [sys.executable, "-m", "lessjob", "verify", through(listing_only).location]
    with subprocess.Popen(
        command, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    ) as process:
        try:
            assert failing.wait(120)
            process.send_signal(number)
            assert process.wait(120)
        finally:
            process.kill()


@pytest.mark.parametrize("fault", ["a proxy's 404", "no length", "a flipped bit", "a reset in an error"])
def test_a_good_object_is_never_called_corrupt(through, fault):
    spoiled = set()

    def spoiling_once(request, upstream):
        status, body, headers = request.forward(upstream)
        if request.command != "GET" or "list-type" in request.path or request.path in spoiled:
            return request.reply(status, body, headers)
        spoiled.add(request.path)
        return {
            "a proxy's 404": lambda: request.reply(404, b"404 page not found"),
            "no length": lambda: request.reply(
                status, body[:-1], headers | {"Content-Length": len(body) - 1}
            ),
            "a flipped bit": lambda: request.reply(status, bytes([body[0] ^ 1]) + body[1:], headers),
            "a reset in an error": lambda: request.reply(503, loopback.s3_error("SlowDown"), cut=True),
        }[fault]()

    chain = Chain(store := through(spoiling_once), "work")
    chain.add("file", b"data")
    commit = chain.commit()
    assert read_chain(store, "work") == [commit]
    assert read_file(store, commit, "file") == b"data"
    spoiled.clear()
    with pytest.raises(LessjobError, match="Delete nothing") if fault == "a flipped bit" else nullcontext():
        copy_file(store, commit, "file", None)

    store.put(commit.files["file"].key, b"rot!")
    with pytest.raises(CorruptError, match="fails its checksum"):
        read_file(store, commit, "file")


def test_an_upload_whose_last_reply_is_lost_is_made_again(through, monkeypatch):
    monkeypatch.setattr(s3, "_UPLOAD", TransferConfig(multipart_threshold=1))
    completions = itertools.count()

    def forgetful(request, upstream):
        attempt = next(completions) if request.command == "POST" and "uploadId" in request.path else None
        if attempt == 1:
            return request.reply(404, loopback.s3_error("NoSuchUpload"))
        answer = request.forward(upstream)
        return request.reset() if attempt == 0 else request.reply(*answer)

    (store := through(forgetful)).put("key", b"data")
    assert store.get("key") == b"data"


def test_a_report_is_stored_for_a_browser_to_show(bucket):
    (store := open_store(bucket)).put("report.html", b"<p>")
    head = store.client.head_object(Bucket=store.bucket, Key="report.html")
    assert head["ContentType"] == "text/html; charset=utf-8"


def test_a_store_whose_conditional_writes_are_not_atomic_is_refused(through, bucket):
    open_store(f"{bucket}/run").probe()  # on another server, from which it was then copied
    taken = {f"/{bucket.removeprefix('s3://')}/run/lessjob-store"}

    def checking_then_writing(request, upstream):
        if "If-None-Match" in request.headers:
            if request.path in taken:
                return request.reply(412, loopback.s3_error("PreconditionFailed"))
            del request.headers["If-None-Match"]
            time.sleep(0.1)
            taken.add(request.path)
        return faithfully(request, upstream)

    store = through(checking_then_writing)
    for _ in range(2):
        with pytest.raises(StoreError, match="lets two writers create one key"):
            store.probe()
    assert [entry.key for entry in store.list()] == ["lessjob-store"]


def test_a_retry_that_meets_its_own_write_has_won(through):
    seen = itertools.count()

    def forgetful(request, upstream):
        attempt = next(seen) if request.command == "PUT" else None
        if attempt == 0:
            return request.reply(409, loopback.s3_error("ConditionalRequestConflict"))
        answer = request.forward(upstream)
        return request.reset() if attempt == 1 else request.reply(*answer)

    store = through(forgetful)
    assert store.create("key", b"ours")
    assert not store.create("key", b"theirs")


def test_patience_ends_and_is_not_spent_twice_on_one_outage(through, monkeypatch):
    monkeypatch.setenv("LESSJOB_PATIENCE_SECONDS", "0.3")
    asked = []
    store = through(lambda request, _: (asked.append(1), request.reply(503, loopback.s3_error("SlowDown"))))
    with pytest.raises(OutageError, match="SlowDown"):
        store.create("key", b"ours")
    asked.clear()
    with pytest.raises(OutageError, match="SlowDown"):
        store.delete("key")
    assert len(asked) == 1


def test_a_large_object_goes_in_parts_and_streams_back_in_order_despite_cuts(through, monkeypatch):
    monkeypatch.setattr(
        s3, "_UPLOAD", TransferConfig(multipart_threshold=5 << 20, multipart_chunksize=5 << 20)
    )
    monkeypatch.setattr(s3, "_PART", 5 << 20)
    paths, ranges = [], set()

    def cutting_once(request, upstream):
        paths.append(request.path)
        first_time = "Range" in request.headers and request.headers["Range"] not in ranges
        ranges.add(request.headers["Range"])
        request.reply(*request.forward(upstream), cut=first_time)

    store, data = through(cutting_once), random.Random(0).randbytes(11 << 20)
    store.put("large", data)
    assert sum("partNumber" in path for path in paths) == 3
    assert find(store.url("large"))[0].sha256() == hashlib.sha256(data).hexdigest()


def test_an_empty_object_is_read_even_if_the_refusal_of_its_range_has_no_body(through):
    def terse(request, upstream):
        status, body, headers = request.forward(upstream)
        return request.reply(416) if status == 416 else request.reply(status, body, headers)

    store = through(terse)
    store.put("empty", b"")
    assert store.get("empty") == b""


def test_a_store_that_ignores_the_condition_is_refused(through, job_file):
    def ignoring(request, upstream):
        del request.headers["If-None-Match"]
        faithfully(request, upstream)

    store = through(ignoring)
    for _ in range(2):
        with pytest.raises(StoreError, match="ignores If-None-Match"):
            tiny.run_job(job_file, f"store={store.location}")
    assert not store.list("commits")


def test_a_403_is_never_read_as_absent(through):
    with pytest.raises(StoreError, match=r"access denied.*s3:ListBucket"):
        through(lambda request, _: request.reply(403)).get("key")


@pytest.mark.parametrize(
    ("call", "action"),
    [
        (lambda store: store.put("key", b"data"), "s3:PutObject"),
        (lambda store: store.stat("key"), "s3:GetObject"),
        (lambda store: store.delete("key"), "s3:DeleteObject"),
        (lambda store: store.list(), "s3:ListBucket"),
    ],
)
def test_a_refusal_comes_at_once_with_its_action_and_the_servers_reason(through, call, action):
    reason, asked = "User: pod is not authorized to perform: kms:GenerateDataKey on resource: key/1", []

    def refusing(request, _):
        asked.append(request.command)
        request.reply(403, loopback.s3_error("AccessDenied", reason))

    with pytest.raises(StoreError, match=f"denied for {action} .AccessDenied: {reason}"):
        call(through(refusing))
    assert len(asked) == len(set(asked))


def test_listings_are_followed_to_their_last_page(through):
    def paging(request, upstream):
        request.path += (
            "&max-keys=2" if "list-type" in request.path and "max-keys" not in request.path else ""
        )
        faithfully(request, upstream)

    store = through(paging)
    for key in "abcde":
        store.put(key, b"")
    assert [entry.key for entry in store.list()] == list("abcde")


def test_a_custom_endpoint_gets_none_of_boto3s_own_checksums(through):
    headers = []
    store = through(
        lambda request, upstream: (headers.append(str(request.headers)), faithfully(request, upstream))
    )
    store.put("key", b"data")
    store.create("other", b"data")
    assert store.get("key") == b"data"
    assert not [text for text in headers if "checksum" in text.lower() or "aws-chunked" in text]


def test_credentials_that_expire_are_renewed_though_their_issuer_is_away_at_first(
    through, monkeypatch, tmp_path
):
    key_file, config = tmp_path / "key.json", tmp_path / "config"
    config.write_text(f"[default]\ncredential_process = cat {key_file}\n")
    monkeypatch.setattr(outages, "FIRST_CONTACT_SECONDS", 60)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    signatures = []
    store = through(
        lambda request, up: (signatures.append(request.headers["Authorization"]), faithfully(request, up))
    )
    expiry = (datetime.now(UTC) + timedelta(minutes=5)).isoformat()  # soon enough to be renewed on each use
    for key in ("dummy-first", "dummy-second"):
        keys = {"Version": 1, "AccessKeyId": key, "SecretAccessKey": "dummy", "Expiration": expiry}
        key_file.unlink(missing_ok=True)
        threading.Timer(0.2, FolderStore(tmp_path).put, [key_file.name, json.dumps(keys).encode()]).start()
        store.put("key", b"data")
        assert f"Credential={key}/" in signatures[-1]


def test_a_frozen_bucket_is_not_waited_for_in_silence(through, monkeypatch):
    monkeypatch.setattr(s3client, "_READ_SECONDS", 0.2)
    monkeypatch.setattr(outages, "_QUIET_SECONDS", 0.1)
    said = []

    def frozen_until_that_is_said(request, upstream):
        said.extend(log.current_waits())
        return faithfully(request, upstream) if said else time.sleep(0.5)

    assert through(frozen_until_that_is_said).list() == []
    assert "Read timeout" in said[0].message


@pytest.mark.timeout(60)
@pytest.mark.parametrize("size", [0, 9, 10, 11, 14, 15, 10 + 12 * s3._PARTS_IN_FLIGHT])
def test_an_object_is_whole_in_any_number_of_parts(bucket, monkeypatch, size):
    monkeypatch.setattr(s3, "_AT_ONCE", 10)
    monkeypatch.setattr(s3, "_PART", 4)
    (store := open_store(bucket)).put("key", data := bytes(range(size)))
    store.download("key", streamed := io.BytesIO())
    assert store.get("key") == streamed.getvalue() == data


def test_an_object_that_is_replaced_during_a_read_is_not_spliced(bucket, monkeypatch):
    monkeypatch.setattr(s3, "_PART", 4)
    (store := open_store(bucket)).put("key", b"the old one")
    with pytest.raises(LessjobError, match="changed while it was being read"):
        store.download("key", Mock(write=lambda _: store.put("key", b"the new one")))
