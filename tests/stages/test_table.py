"""A stage or a scorer is one module and one entry in a list. A copy of lessjob gets a toy of each."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

ROOT = Path(__file__).parents[2]

STAGE = """
from lessjob.run.rows import jsonl
from lessjob.stages.stage import Stage, along
from lessjob.store.chain import Chain

def work(run, index):
    chain = Chain(run.store, f"tally/{index}", inputs=[run.pool.manifest])
    chain.add("lengths.json", jsonl([run.pool.index.lengths[index::2]]))
    chain.commit()

STAGE = Stage(
    name="tally",
    summary="Counts tokens.",
    image="core",
    needs=lambda job: ["prepare"],
    units=lambda run: [along(run, "tally", n, f"half {n}", {f"tally/{n}": 1}) for n in (0, 1)],
    counts="parts",
    work=work,
    indexes="float64 2",
)
"""
SCORER = """
import json
import numpy as np
from lessjob.scoring.scorer import Scored, Scorer
from lessjob.scoring.scores import Scores
from lessjob.store.chain import read_file

def score(run, methods, sets):
    lengths = np.zeros(len(run.pool), np.float32)
    halves = [run.require(f"tally/{n}", "tally") for n in (0, 1)]
    for n, half in enumerate(halves):
        lengths[n::2] = json.loads(read_file(run.store, half, "lengths.json"))
    for key, rows in sets.items():
        shares = np.repeat(lengths[:, None] / lengths.sum(), len(rows.subtasks), 1)
        yield Scored("longest", key, Scores(run.pool.index.ids, rows.subtasks, shares), halves)

SCORERS = [Scorer(name="longest", version=1, answers="Is it long?", needs=("tally",), score=score)]
"""


@pytest.mark.sweep
def test_a_toy_stage_and_a_toy_scorer_show_everywhere(tmp_path, tiny_model):
    checkout = tmp_path / "checkout"
    for folder in ("lessjob", "charts", "images"):
        shutil.copytree(ROOT / folder, checkout / folder, symlinks=True)
    shutil.copy(ROOT / "Makefile", checkout)
    for package, module, text, entry in (
        ("stages", "tally", STAGE, ('"prepare",', '"prepare", "tally",')),
        ("scoring", "longest", SCORER, ('"bm25":', '"longest": "longest", "bm25":')),
    ):
        (checkout / f"lessjob/{package}/{module}.py").write_text(text)
        table = checkout / f"lessjob/{package}/__init__.py"
        table.write_text(table.read_text().replace(*entry))

    def call(*command):
        return " ".join(subprocess.check_output(command, cwd=checkout, text=True).split())

    def lessjob(*arguments):
        return call(sys.executable, "-m", "lessjob", *arguments)

    job_file = tiny.write_job(tmp_path, tiny_model(), methods=["longest", "bm25"])
    assert "tally 2 of 2 units, 2 parts" in lessjob("plan", job_file)
    assert "tally pending 0/2 parts" in lessjob("status", job_file)
    # Its workers ignore the current folder, so the copy is put on their path.
    assert "12 rows ranked by longest" in call(
        "env", f"PYTHONPATH={checkout}", sys.executable, "-m", "lessjob", "run", job_file
    )
    assert "tally finished 2/2 parts" in lessjob("status", tmp_path / "store")

    results = tmp_path / "store/results/skills"
    lines = list(map(json.loads, (results / "longest/scores/scores.jsonl").read_text().splitlines()))
    assert abs(sum(line["score_max"] for line in lines) - 1) < 1e-6
    assert "<b>longest</b> asks: Is it long?" in (results / "report.html").read_text()

    call(sys.executable, "-m", "lessjob.generate")
    assert '"neededBy" (list "longest")' in (checkout / "charts/tally/templates/job.yaml").read_text()
    assert '"tally"' in (checkout / "charts/tally/values.schema.json").read_text()
    assert "--target tally --tag r/lessjob-tally:" in call("make", "--dry-run", "images", "REGISTRY=r")
