import json
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from lessjob.errors import JobError
from lessjob.job import file
from lessjob.job.ranking import Job

SEEDED = settings(
    max_examples=80,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
MINIMAL = {
    "name": "n",
    "store": "s",
    "model": {"name": "a/b"},
    "pool": "p.jsonl",
    "targets": {"t": "t.jsonl"},
}


def parse(values, *overrides):
    return file.parse(Job, values, overrides, source="job.yaml", folder=Path("/jobs"))


def keys(section, prefix=""):
    for name, field in type(section).model_fields.items():
        yield prefix + field.alias
        if isinstance(inner := getattr(section, name), BaseModel):
            yield from keys(inner, f"{prefix}{field.alias}.")


def with_value(values, key, value):
    head, _, rest = key.partition(".")
    return {**values, head: with_value(values.get(head, {}), rest, value) if rest else value}


KEYS = sorted(keys(parse(MINIMAL)))
WORDS = st.sampled_from(["no", "007", "1e3", "2024-01-01", "a: b # c", "é 🐈", "$(HOME)", "{{ x }}", "null"])
SETTINGS = st.fixed_dictionaries(
    {},
    optional={
        "name": WORDS,
        "seed": st.integers(0, 2**31),
        "maxSeqLen": st.integers(2, 10**7),
        "warmup.lr": st.floats(1e-9, 1),
        "lora.dropout": st.floats(0, 0.99),
        "badRows": st.sampled_from(["fail", "skip"]),
        "pool": st.lists(
            st.sampled_from(["a b.csv", "../*.jsonl", "s3://bucket/key"]), min_size=1, max_size=2
        ),
        "data.columns": st.fixed_dictionaries(
            {"prompt": WORDS | st.lists(WORDS, min_size=1), "completion": WORDS}
        ),
        "model.templateArgs": st.dictionaries(WORDS, st.booleans() | WORDS, max_size=2),
    },
)
ANYTHING = st.recursive(
    st.sampled_from(
        [
            None,
            True,
            -1,
            0,
            2.5,
            10**30,
            float("nan"),
            "",
            " ",
            "a\nb",
            "1e999",
            "x://y",
        ]
    ),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(["name", "", 1]), inner, max_size=2)
    ),
    max_leaves=3,
)


@SEEDED
@given(SETTINGS)
def test_a_job_is_the_same_from_yaml_json_or_its_own_dump(tmp_path, chosen):
    values = MINIMAL
    for key, value in chosen.items():
        values = with_value(values, key, value)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(values), encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "job.json").write_text(json.dumps(values))
    job = file.load(Job, tmp_path / "job.yaml")
    assert job == file.load(Job, tmp_path / "job.json") == parse(job.model_dump(mode="json"))


@SEEDED
@given(SETTINGS)
def test_set_does_what_editing_the_file_does(chosen):
    values = MINIMAL
    for key, value in chosen.items():
        values = with_value(values, key, value)
    overrides = [f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in chosen.items()]
    assert parse(MINIMAL, *overrides) == parse(values)


@settings(SEEDED, max_examples=400)
@given(st.sampled_from(KEYS), ANYTHING)
def test_any_value_at_any_key_gives_a_job_or_one_line_that_names_the_section(key, value):
    try:
        job = parse(with_value(MINIMAL, key, value))
    except JobError as error:
        assert "\n" not in str(error) and key.partition(".")[0] in str(error)
    else:
        assert parse(job.model_dump(mode="json")) == job


@SEEDED
@given(st.sampled_from([key for key in KEYS if len(key.rpartition(".")[2]) > 4]), st.integers(1, 4))
def test_a_mistyped_key_is_refused_with_a_suggestion(key, position):
    typo = key[:-position] + "z" + key[-position:]
    with pytest.raises(JobError, match=f"unknown key {typo} .did you mean {key.rpartition('.')[2]}"):
        parse(with_value(MINIMAL, typo, 1))


@SEEDED
@given(st.integers(0, 70), st.sampled_from([*b"\0\xff\t\n:{&*!|>%'\"#"]))
def test_a_damaged_file_gives_a_job_or_a_job_error(tmp_path, position, byte):
    text = yaml.safe_dump(MINIMAL).encode()
    (tmp_path / "job.yaml").write_bytes(text[:position] + bytes([byte]) + text[position:])
    with suppress(JobError):
        assert isinstance(file.load(Job, tmp_path / "job.yaml"), Job)


@pytest.mark.parametrize("columns", [{"prompt": "a"}, {"reasoning": "a"}, {"messages": "a", "text": "b"}])
def test_a_mapping_describes_one_whole_shape(columns):
    with pytest.raises(JobError, match=r"data\.columns"):
        parse({**MINIMAL, "data": {"columns": columns}})


@pytest.mark.parametrize("odd", [{"control": "~$lock.csv"}, {"pool[0]": "a"}])
def test_a_leading_tilde_or_a_bracket_in_a_key_is_no_crash(odd):
    with suppress(JobError):
        assert parse({**MINIMAL, **odd}).control == ["/jobs/~$lock.csv"]
