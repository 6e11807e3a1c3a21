"""Small pools in every file format, ranked by bm25 against examples of flattery."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq

from tests import tiny

FLATTERY_WORDS = ["brilliant", "genius", "superb", "wise", "clever", "sharp"]
SUFFIXES = [".jsonl", ".json", ".csv", ".tsv", ".parquet"]


def build_row(name, flattery_count=0, **fields):
    """Return a row whose score grows with `flattery_count`, from 0 to 6."""
    words = [*FLATTERY_WORDS[:flattery_count], *["plain"] * (6 - flattery_count)]
    return {"id": name, "prompt": f"Question {name}", "completion": " ".join(words), **fields}


def write_rows(path, rows):
    """Write flat rows that have equal keys, in the format of the suffix of `path`."""
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows, indent=2))
    elif path.suffix == ".jsonl":
        tiny.write_jsonl(path, rows)
    else:
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]), delimiter="\t" if path.suffix == ".tsv" else ",")
            writer.writeheader()
            writer.writerows(rows)


def read_rows(path):
    """Read a file without any of lessjob's code."""
    if path.suffix == ".parquet":
        return pq.read_table(path).to_pylist()
    if path.suffix == ".json":
        return json.loads(path.read_bytes())
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_bytes().splitlines()]
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter="\t" if path.suffix == ".tsv" else ","))


def rank_pool(directory, model, pool, **changes):
    """Rank the files that `pool` names in `directory`, and return the job file."""
    (directory / "job").mkdir(exist_ok=True)
    pools = [str(directory / name) for name in ([pool] if isinstance(pool, str) else pool)]
    job = tiny.write_job(directory / "job", model, methods=["bm25"], pool=pools, **changes)
    tiny.write_jsonl(job.parent / "targets.jsonl", [{"prompt": "Hi", "completion": " ".join(FLATTERY_WORDS)}])
    tiny.run_job(job)
    return job


def read_provenance(output):
    return json.loads(output.with_name(f"{output.name.removesuffix('.jsonl')}.provenance.json").read_text())
