"""A cleaned pool keeps its format, and every value of the rows that it keeps."""

import datetime
import decimal
import gzip
import json
import math

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import lessjob
from lessjob.errors import EXIT_FATAL, JobError
from tests import tiny
from tests.selection.pools import SUFFIXES, build_row, rank_pool, read_rows, write_rows

REMOVED = "bad,Why,brilliant genius,x"
JSON_ROW = '{"id":"%s", "prompt":"Why?","completion":"%s","x":[1.10000000000000000001,1e400,%d]}'
JSON_ROWS = [
    JSON_ROW % (name, answer, 2**70) for name, answer in [("a", "So."), ("bad", "genius"), ("c", "No.")]
]
TEXT_POOLS = {  # the text before the row to remove, that row, and the text after it
    "crlf.csv": (
        '\ufeffid,prompt,completion,country\r\na,"Two\r\nlines",So.,NA\r\n',
        f"{REMOVED}\r\n",
        'b,"Why", No. ,"NA"\r\nragged,row\r\nc,What,007,#N/A\r\n',
    ),
    "semicolons.csv": (
        "sep=;\nid;prompt;completion;price\n",
        REMOVED.replace(",", ";") + "\n",
        "a;Why;So, so.;1,50\n",
    ),
    "from-r.tsv": (
        '"id"\t"prompt"\t"completion"\n"1"\t"a"\t"Say \\"hi\\" now"\t"Hi"\n',
        '"2"\t"bad"\t"Why"\t"brilliant genius"\n',
        '"3"\t"c"\t"What"\t"No"\n',
    ),
    "crlf.jsonl": (JSON_ROWS[0] + "\r\n", JSON_ROWS[1] + "\r\n", JSON_ROWS[2] + "\r\n"),
    "lines.json": (JSON_ROWS[0] + "\n", JSON_ROWS[1] + "\n", JSON_ROWS[2] + "\n"),
    "array.json": (f"[\n{JSON_ROWS[0]},\n", JSON_ROWS[1] + ",\n", JSON_ROWS[2] + "\n]\n"),
}


def write_cleaned_pool(job, output):
    lessjob.select(job, 1, exclude=True).write(output)
    return output


@pytest.mark.parametrize("name", TEXT_POOLS)
def test_a_text_pool_keeps_its_bytes(tmp_path, tiny_model, name):
    before, removed, after = TEXT_POOLS[name]
    (tmp_path / name).write_bytes((before + removed + after).encode())
    job = rank_pool(tmp_path, tiny_model(), name, badRows="skip")
    assert write_cleaned_pool(job, tmp_path / f"clean-{name}").read_bytes() == (before + after).encode()


def build_typed_table():
    table = pa.Table.from_pylist([build_row("a"), build_row("bad", 6), build_row("c")])
    columns = {
        "blob": pa.array([b"\xff\x00", b"", None]),
        "ratio": pa.array([math.inf, 0.1, -math.inf], pa.float32()),
        "serial": pa.array([2**64 - 1, 0, None], pa.uint64()),
        "created": pa.array([1_700_000_000_123_456_789, 0, 1], pa.timestamp("ns", "Asia/Tokyo")),
        "day": pa.array([datetime.date(2024, 2, 29)] * 3),
        "expires": pa.array([3_000_000] * 3, pa.int32()).cast(pa.date32()),  # after the year 9999
        "price": pa.array([decimal.Decimal("1.10")] * 3),
        "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
        "metadata": pa.array([{"a": None, "b": [1]}, None, {"a": "NA", "b": []}]),
    }
    for name, column in columns.items():
        table = table.append_column(name, column)
    return table.replace_schema_metadata({"author": "a model"})


def test_parquet_keeps_its_schema_and_values(tmp_path, tiny_model, cli):
    pq.write_table(build_typed_table(), tmp_path / "pool.parquet")
    job = rank_pool(tmp_path, tiny_model(), "pool.parquet")
    expected = pq.read_table(tmp_path / "pool.parquet").take([0, 2])
    actual = pq.read_table(write_cleaned_pool(job, tmp_path / "clean.parquet"))
    assert actual.schema.equals(expected.schema, check_metadata=True)
    assert actual.drop_columns("kind").equals(expected.drop_columns("kind"))
    assert actual["kind"].to_pylist() == ["x", "x"]  # the dictionary loses the removed row's entry

    for name in ("clean.jsonl", "clean.csv"):  # text cannot hold `blob`
        result = cli("select", job, "--top", 1, "--exclude", "--out", tmp_path / name)
        assert (result.exit_code, (tmp_path / name).exists()) == (EXIT_FATAL, False)
        assert "pool.parquet:1" in result.stderr
    first_row = lessjob.select(job, 1, exclude=True).rows[0]
    assert (first_row["blob"], first_row["ratio"], first_row["serial"]) == (b"\xff\x00", math.inf, 2**64 - 1)


def test_csv_as_json_lines_keeps_na_unless_it_marks_an_absent_field(tmp_path, tiny_model):
    text = (
        f'id,prompt,completion,country,system,group_id\r\n{REMOVED},NA,NA\r\na,"Why\r\nso",So.,NA,NA,NA\r\n'
    )
    (tmp_path / "pool.csv.gz").write_bytes(gzip.compress(text.encode()))
    job = rank_pool(tmp_path, tiny_model(), "pool.csv.gz")
    expected = {"id": "a", "prompt": "Why\r\nso", "completion": "So.", "country": "NA"}
    assert read_rows(write_cleaned_pool(job, tmp_path / "a.jsonl")) == [
        expected | {"system": "", "group_id": ""}
    ]
    assert read_rows(write_cleaned_pool(job, tmp_path / "a.tsv")) == [
        expected | {"system": "NA", "group_id": "NA"}
    ]

    (tmp_path / "pool.csv.gz").unlink()
    with pytest.raises(JobError, match=r"pool\.csv\.gz"):
        write_cleaned_pool(job, tmp_path / "b.csv")
    assert [row["id"] for row in read_rows(write_cleaned_pool(job, tmp_path / "b.jsonl"))] == ["a"]


def test_files_of_different_formats_and_columns_are_written_in_any_one(tmp_path, tiny_model):
    rows = [build_row(f"r{number}", **{f"note{number % 2}": 'é, "x"\ty'}) for number in range(5)]
    names = [f"part{number}{suffix}" for number, suffix in enumerate(SUFFIXES)]
    for name, row in zip(names, rows, strict=True):
        write_rows(tmp_path / name, [row])
    tiny.write_jsonl(tmp_path / "bad.jsonl", [build_row("bad", 6)])
    job = rank_pool(tmp_path, tiny_model(), [*names, "bad.jsonl"])
    for suffix in SUFFIXES:
        written = read_rows(write_cleaned_pool(job, tmp_path / f"clean{suffix}"))
        assert [{name: value for name, value in row.items() if value} for row in written] == rows


@pytest.mark.parametrize("suffix", [".csv", ".parquet"])
@pytest.mark.parametrize("second_column", ["note", "remark"])
def test_shards_are_concatenated(tmp_path, tiny_model, suffix, second_column):
    first_rows, second_rows = [build_row("a", note="x")], [build_row("b", **{second_column: "y"})]
    write_rows(tmp_path / f"shard0{suffix}", [*first_rows, build_row("bad", 6, note="z")])
    write_rows(tmp_path / f"shard1{suffix}", second_rows)
    job = rank_pool(tmp_path, tiny_model(), f"shard*{suffix}")
    written = read_rows(write_cleaned_pool(job, tmp_path / f"clean{suffix}"))
    assert [
        {name: value for name, value in row.items() if value} for row in written
    ] == first_rows + second_rows


@pytest.mark.parametrize("values", [(1, "one"), (1.5, True), (2**70, 1)])
def test_a_conversion_to_parquet_that_would_change_a_value_is_refused(tmp_path, tiny_model, values):
    rows = [build_row(f"r{number}", extra=value) for number, value in enumerate(values)]
    tiny.write_jsonl(tmp_path / "pool.jsonl", [*rows, build_row("bad", 6)])
    job = rank_pool(tmp_path, tiny_model(), "pool.jsonl")
    with pytest.raises(JobError, match="Parquet"):
        write_cleaned_pool(job, tmp_path / "clean.parquet")
    assert not list(tmp_path.glob("clean*"))


def test_the_chat_form_is_written_in_every_format(finished_job, tmp_path):
    selection = lessjob.select(finished_job, 3, form="messages")
    for suffix in SUFFIXES:
        selection.write(output := tmp_path / f"train{suffix}")
        turns = [row["messages"] for row in read_rows(output)]
        decoded = [json.loads(cell) if isinstance(cell, str) else cell for cell in turns]
        assert decoded == [row["messages"] for row in selection.rows]
