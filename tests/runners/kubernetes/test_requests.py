"""Pods that load the model request what `plan` prints."""

import json
import re
import sys

import pytest

from lessjob.run import sizing
from lessjob.store import open_store
from tests import tiny
from tests.formats.test_formats import unpack


def get_planned_requests(cli, job_path, *options):
    output = cli("plan", job_path, *options).output
    match = re.search(r"(\d+Gi) of memory and (\d+Gi) of ephemeral", output)
    assert match, output
    return {"memory": match[1], "ephemeral-storage": match[2]}


def get_pushed_requests(cli, job_path, *options):
    values_path = job_path.with_name("values.json")
    result = cli("push", job_path, "--out", values_path, *options)
    assert result.exit_code == 0, result.output
    return json.loads(values_path.read_text())["lessjob"]["requests"]


@pytest.fixture(autouse=True)
def _scale_estimates(monkeypatch):
    """Rounded up to GiB, all tiny jobs would have the same requests."""
    for name in ("_TOKEN_BYTES", "_CHECKPOINT_BYTES"):
        monkeypatch.setattr(sizing, name, sizing.GIB)


def test_pods_of_a_format_1_store_request_what_plan_prints(bucket, cli, tmp_path, monkeypatch):
    directory = unpack("v1-unfinished", tmp_path)
    store = open_store(f"{bucket}/run")
    for key in open_store(str(directory / "in-warmup")).keys(""):
        store.put(key, (directory / "in-warmup" / key).read_bytes())
    arguments = (directory / "job.yaml", f"--set=store={store.location}")
    expected = get_planned_requests(cli, *arguments)
    assert get_pushed_requests(cli, *arguments) == expected

    monkeypatch.setitem(sys.modules, "transformers", None)  # as in the controller's image
    pushed_job_path = (directory / "values.json").rename(directory / "pushed.json")  # its model is on S3
    assert get_pushed_requests(cli, pushed_job_path) == expected


def test_pods_of_a_grown_pool_request_what_plan_prints(bucket, job_file, cli):
    store_option = f"--set=store={bucket}/run"
    for row_count in (12, 16):
        tiny.write_jsonl(job_file.with_name("pool.jsonl"), tiny.rows(row_count))
        assert cli("stage", "prepare", job_file, store_option).exit_code == 0
    expected = get_planned_requests(cli, job_file, store_option)
    assert get_pushed_requests(cli, job_file, store_option) == expected
