"""No secret reaches Helm's values, a store or the terminal."""

import base64
import html
import json
import os
import shutil
import subprocess
import sys
from urllib.parse import quote, unquote_plus

import pytest

from lessjob.bundled import bundled
from lessjob.errors import EXIT_FATAL
from tests import loopback, tiny
from tests.curation.conftest import Lab
from tests.curation.server import Raw, Server

MARKER = "hunter2x9"  # a substring of every secret
HUB_TOKEN = f"hf_{MARKER}{'aB' * 13}"
PROXY_URL = f"http://me:{MARKER}@proxy.example:3128"
RANKING_JOB = {
    "name": "advice",
    "store": "s3://bucket/run",
    "model": {"name": "owner/model"},
    "pool": "s3://bucket/pool.jsonl",
    "targets": {"skills": "s3://bucket/targets.jsonl"},
}
CURATION_JOB = {"name": "lots", "store": "s3://bucket/lots", "rows": 20, "generate": {"domains": ["law"]}}


def build_env(**variables):
    return {"kubernetes": {"env": variables}}


def build_role(key_env):
    return {"name": "local", "baseUrl": "http://127.0.0.1:9/v1", "keyEnv": key_env}


# Each case has the key that the error must name, and the sections that are added to a job.
RANKING_CASES = [
    ("OPENAI_CUSTOM_HEADERS", build_env(OPENAI_CUSTOM_HEADERS=f"X-Gateway: {MARKER}")),
    ("hf_token", build_env(hf_token=MARKER)),
    ("PGPASSWORD", build_env(PGPASSWORD=MARKER)),
    ("MYSQL_PWD", build_env(MYSQL_PWD=MARKER)),
    ("AZURE_CONNECTION_STRING", build_env(AZURE_CONNECTION_STRING=f"AccountName=a;AccountKey={MARKER}")),
    ("AWS_SECRET_ACCESS_KEY", build_env(AWS_SECRET_ACCESS_KEY=f"/ab/{MARKER}")),
    ("AZURE_OPENAI_KEY", build_env(AZURE_OPENAI_KEY=MARKER)),
    ("HTTPS_PROXY", build_env(HTTPS_PROXY=PROXY_URL)),
    ("https_proxy", build_env(https_proxy=f"me:{MARKER}@proxy.example:3128")),
    ("AWS_ENDPOINT_URL", build_env(AWS_ENDPOINT_URL=f"https://me:a/b@{MARKER}@s3.example")),
    ("HF_ENDPOINT", build_env(HF_ENDPOINT=f"https://hub.example/?access_token={MARKER}")),
    ("HUB", build_env(HUB=HUB_TOKEN)),
    ("ALL_PROXY", {"kubernetes": {"stages": {"prepare": build_env(ALL_PROXY=PROXY_URL)["kubernetes"]}}}),
    ("annotations", {"kubernetes": {"annotations": {"source": PROXY_URL}}}),
    ("registry", {"kubernetes": {"registry": f"me:{MARKER}@registry.example/team"}}),
    ("hfToken.key", {"kubernetes": {"hfToken": {"secret": "hub", "key": HUB_TOKEN}}}),
    ("store", {"store": f"s3://AKIAEXAMPLE:/12/{MARKER}@bucket/run"}),
    ("pool", {"pool": [f"https://bucket.example/pool.jsonl?X-Amz-Signature={MARKER}"]}),
    ("targets.skills", {"targets": {"skills": f"hf://{HUB_TOKEN}@datasets/owner/name/a.jsonl"}}),
    ("model.revision", {"model": {"name": "owner/model", "revision": HUB_TOKEN}}),
]
CURATION_CASES = [
    *(
        ("models.drafter.keyEnv", {"models": {"drafter": build_role(key)}})
        for key in (HUB_TOKEN, f"sk-{MARKER}", MARKER, f"AB12{MARKER.upper()}CD34EF56")
    ),
    ("LAB", {"models": {"drafter": build_role("LAB")}, **build_env(LAB=MARKER)}),
    (
        "LAB",
        {
            "benchmark": {"models": [build_role("LAB")]},
            "kubernetes": {"stages": {"curate": {"env": {"LAB": MARKER}}}},
        },
    ),
]
parametrize_secret_cases = pytest.mark.parametrize(
    ("chart", "job", "key", "changes"),
    [pytest.param("prepare", RANKING_JOB, *case, id=case[0]) for case in RANKING_CASES]
    + [pytest.param("curate", CURATION_JOB, *case, id=case[0]) for case in CURATION_CASES],
)
HARMLESS_SETTINGS = {
    "env": {
        "TOKENIZERS_PARALLELISM": "false",
        "AWS_ACCESS_KEY_ID": "AKIAEXAMPLE",
        "AWS_WEB_IDENTITY_TOKEN_FILE": "/var/run/token",
        "AWS_ENDPOINT_URL": "http://[::1]:9000/tenant@site",
        "HTTPS_PROXY": "proxy.example:3128",
        "HF_TOKEN": None,
        "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
        "S3_NO_AUTH": "true",
        "SSL_CLIENT_KEY": "/etc/tls/client.pem",
    },
    "annotations": {
        "source": "ssh://git@git.example/team/job.git",
        "owner": '{"url":"http://wiki.example:80","contact":"mailto:team@example.com"}',
    },
    "stages": {"curate": {"image": f"curate:1@sha256:{'0' * 64}"}},
    "secrets": ["task-abcdefghijklmnopqrstuvwxyz0123456789"],
}


def render_chart(chart, values):
    if not shutil.which("helm"):
        pytest.skip("helm is not on PATH")
    values = values | {"kubernetes": {"registry": "registry.example"} | values.get("kubernetes", {})}
    command = ["helm", "template", "release", bundled("charts") / chart, "--values=-"]
    return subprocess.run(command, input=json.dumps(values), capture_output=True, text=True)


def assert_secret_refused(output, key):
    assert key in output and "kubernetes.secrets" in output
    assert MARKER not in output.lower()


@parametrize_secret_cases
@pytest.mark.parametrize("source", ["file", "--set"])
def test_push_refuses_a_secret(chart, job, key, changes, source, cli, tmp_path):
    job_path, output_path = tmp_path / "job.yaml", tmp_path / "values.yaml"
    job_path.write_text(json.dumps(job | changes if source == "file" else job))
    options = [f"--set={name}={json.dumps(value)}" for name, value in changes.items() if source == "--set"]
    result = cli("push", job_path, "--out", output_path, *options)
    assert result.exit_code == EXIT_FATAL and not output_path.exists()
    assert_secret_refused(result.output, key)


@parametrize_secret_cases
def test_helm_alone_refuses_a_secret(chart, job, key, changes):
    result = render_chart(chart, job | changes)
    assert result.returncode and not result.stdout
    assert_secret_refused(result.stderr, key)


@pytest.mark.parametrize("key_env", ["MY_SERVER_KEY", "LAB2", "vllm_api_key"])
def test_values_that_only_resemble_secrets_are_accepted(key_env, cli, tmp_path):
    job = CURATION_JOB | {"models": {"drafter": build_role(key_env)}, "kubernetes": HARMLESS_SETTINGS}
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    result = cli("curate", tmp_path / "job.yaml", "--dry-run", "--set=store=release")
    assert result.exit_code == 0, result.output
    rendered = render_chart("curate", job)
    assert rendered.returncode == 0, rendered.stderr


def test_a_secret_copied_from_the_environment_is_refused_under_any_name(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("GATEWAY_TOKEN", secret := f"{MARKER}-0123456789")
    result = cli("init", tmp_path / "job.yaml", f"--set=kubernetes.env.GATEWAY={secret}")
    assert result.exit_code == EXIT_FATAL and not list(tmp_path.iterdir())
    assert_secret_refused(result.output, "kubernetes.env.GATEWAY")


@pytest.mark.parametrize(
    ("job_text", "arguments"),
    [
        (f"kubernetes: {{env: {{A: *{MARKER}}}}}", ["job.yaml"]),
        (f"kubernetes: {{env: {{A: !{MARKER} }}}}", ["job.yaml"]),
        (f"{HUB_TOKEN}: 1", ["job.yaml"]),
        ("name: a", ["job.yaml", f"--set=kubernetes.env.A: {MARKER}"]),
        ("name: a", ["job.yaml", f"kubernetes.env.HTTPS_PROXY={PROXY_URL}"]),
        ("", [f"s3://AKIAEXAMPLE:{MARKER}/x@bucket/run"]),
    ],
    ids=["YAML alias", "YAML tag", "mapping key", "--set without =", "--set omitted", "store argument"],
)
def test_an_error_about_bad_input_does_not_quote_a_secret(job_text, arguments, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "job.yaml").write_text(job_text)
    result = cli("status", *arguments)
    assert result.exit_code in (2, EXIT_FATAL) and MARKER not in result.output


def escape_punctuation(text, template):
    return "".join(character if character.isalnum() else template % ord(character) for character in text)


API_KEY = f"a+b/{MARKER}&c=="
ENCODERS = {
    "JSON, upper case": lambda key: escape_punctuation(key, "\\u%04X"),
    "JSON, every character": lambda key: "".join(f"\\u{ord(character):04x}" for character in key),
    "JSON, solidus": lambda key: key.replace("/", "\\/"),
    "JSON in JSON": lambda key: json.dumps(escape_punctuation(key, "\\u%04x"))[1:-1],
    "percent": quote,
    "percent, lower case": lambda key: escape_punctuation(key, "%%%02x"),
    "percent, twice": lambda key: quote(quote(key, safe="")),
    "form decoded": unquote_plus,
    "HTML": html.escape,
    "HTML in JSON": lambda key: escape_punctuation(key, "\\u0026#%d;"),
    "HTML, hexadecimal": lambda key: escape_punctuation(key, "&#x%X;"),
}


@pytest.fixture
def lab(tmp_path, monkeypatch):
    """A curation in which every role sends `API_KEY` to a loopback server."""
    monkeypatch.setenv("LAB", API_KEY)
    with Server() as server:
        lab = Lab(tmp_path, server)
        roles = {name: lab.role(name, keyEnv="LAB") for name in ("planner", "drafter", "verifier")}
        lab.job_path = lab.write(models=roles)
        yield lab


@pytest.mark.parametrize("encoding", ENCODERS)
def test_an_escaped_echo_of_the_key_is_not_printed(encoding, lab, cli):
    body = f'{{"error": {{"message": "key <{ENCODERS[encoding](API_KEY)}> is invalid"}}}}'
    lab.server.hook = lambda _: Raw(401, body)
    result = cli("curate", lab.job_path)
    assert result.exit_code == EXIT_FATAL and "key <[key]> is invalid" in result.output


def test_echoes_of_the_key_and_the_proxy_password_are_not_stored(lab, cli, monkeypatch):
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:{MARKER}%21@127.0.0.1:9")  # the server is plain HTTP
    echoes = [*(encode(API_KEY) for encode in ENCODERS.values()), f"{MARKER}!"]
    echoes.append(base64.b64encode(f"me:{MARKER}!".encode()).decode())  # as in Proxy-Authorization
    debug_field = '"debug": [{}]'.format(", ".join(f'"{echo}"' for echo in echoes))

    def respond_with_echoes(call):
        body = json.dumps(call.envelope(json.dumps(call.answer(call.payload))))
        return Raw(200, f"{body[:-1]}, {debug_field}}}")

    lab.server.hook = respond_with_echoes
    assert cli("curate", lab.job_path).exit_code == 0
    entries = [json.loads(path.read_bytes()) for path in lab.folder.glob("release/cache/*/*.json")]
    assert entries and MARKER.encode() not in lab.everything()
    for entry in entries:
        *redacted, base64_echo = json.loads(entry["raw"])["debug"]
        assert redacted == ["[key]"] * len(redacted) and len(base64_echo.replace("[key]", "")) <= 3


@pytest.mark.parametrize("password", [MARKER, f"{MARKER}@x", f"{MARKER}/x", f"{MARKER}#x"])
def test_a_password_in_the_s3_endpoint_is_not_printed(password, cli, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://me:{password}@127.0.0.1:9")
    monkeypatch.setenv("LESSJOB_PATIENCE_SECONDS", "0.1")
    monkeypatch.setattr("lessjob.store.outages._QUIET_SECONDS", 0)  # so that the retry is logged too
    result = cli("verify", "s3://bucket/run")
    assert result.exit_code and "endpoint" in result.output and MARKER not in result.output


def test_an_s3_endpoint_with_a_password_still_works(bucket, s3_endpoint, job_file, cli, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", s3_endpoint.replace("://", f"://me:{MARKER}@"))
    assert cli("stage", "prepare", job_file, f"--set=store={bucket}/run").exit_code == 0


def test_an_s3_error_that_echoes_the_session_token_is_redacted(cli, monkeypatch):
    monkeypatch.setenv("AWS_SESSION_TOKEN", token := f"{MARKER}+/" * 100)  # longer than the quoted reason
    body = loopback.s3_error("InvalidToken", f"token {quote(token)} is invalid")
    with loopback.serving(lambda request: request.reply(403, body)) as url:
        monkeypatch.setenv("AWS_ENDPOINT_URL", url)
        result = cli("verify", "s3://bucket/run")
    assert "token [key] is invalid" in result.output


@pytest.mark.sweep
def test_a_password_in_the_hub_endpoint_is_not_printed(tmp_path):
    job_path = tiny.write_job(tmp_path, "owner/model")
    with loopback.serving(lambda request: request.reply(503, headers={"Retry-After": "0"})) as url:
        variables = {"HF_ENDPOINT": url.replace("://", f"://me:{MARKER}@"), "LESSJOB_PATIENCE_SECONDS": "0"}
        command = [sys.executable, "-m", "lessjob", "run", job_path]
        result = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert "503" in result.stderr and MARKER not in result.stderr
