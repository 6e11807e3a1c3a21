"""A result is the asking job's, or the command says why there is none."""

import json
import resource
import shutil
import signal
import subprocess
import sys

import pytest
import safetensors.numpy

import lessjob
from lessjob.bundled import code_digest
from lessjob.compute import loading
from lessjob.errors import ChangedError, DataError, LessjobError, ModelError, TakenOverError
from lessjob.method import memory, model
from lessjob.results import publishing
from lessjob.run import inputs, settings
from lessjob.run.opening import open_file
from lessjob.run.requests import claim, require_in_charge
from lessjob.runners import local
from lessjob.stages import prepare
from lessjob.stages.table import do_unit
from lessjob.store import FolderStore
from tests import tiny

SCORES = "results/skills/whitened/scores/scores.jsonl"


def edit_targets(job_file):
    """Afterwards its only subtask is `all`."""
    tiny.write_jsonl(job_file.parent / "targets.jsonl", tiny.rows(2, "edited"))


def subtasks(folder):
    return set(json.loads((folder / SCORES).read_text().splitlines()[0])["per_subtask"])


def worker_of(run, job_file):
    return open_file(job_file, [], run.request)


def test_a_second_controller_takes_over_and_the_first_can_change_no_result(job_file, cli, tmp_path):
    first = tiny.run_job(job_file, until="targets")
    pod = worker_of(first, job_file)
    edit_targets(job_file)
    second = tiny.run_job(job_file)
    expected = tiny.score_bytes(second)

    said = r"taken over at .* by the job tiny, from .*, with another targets\.skills"
    with pytest.raises(TakenOverError, match=said):
        require_in_charge(first)
    with pytest.raises(TakenOverError, match=said):
        do_unit(pod, "score", 0)
    require_in_charge(second)

    assert tiny.score_bytes(second) == expected
    assert not tiny.missing(tiny.open_run(job_file), "score")
    for argument in (job_file, tmp_path / "store"):
        assert cli("pull", argument, "--out", tmp_path / "out").exit_code == 0
        assert subtasks(tmp_path / "out") == {"all"}
        assert lessjob.select(argument, 1).scores[0]["per_subtask"].keys() == {"all"}


def test_a_job_that_is_taken_over_as_it_publishes_leaves_no_receipt(job_file, monkeypatch):
    first, upload = tiny.run_job(job_file, until="targets"), FolderStore.upload

    def overtaken(store, key, source):
        if key == SCORES:
            monkeypatch.undo()
            edit_targets(job_file)
            tiny.run_job(job_file)
        upload(store, key, source)

    monkeypatch.setattr(FolderStore, "upload", overtaken)
    with pytest.raises(TakenOverError):
        do_unit(first, "score", 0)
    assert publishing.read_receipt(first.store, "skills") is None
    assert tiny.score_lines(tiny.run_job(job_file))[0]["per_subtask"].keys() == {"all"}


def test_a_job_that_is_refused_or_only_evaluates_takes_nothing_over(finished_job, tmp_path):
    running = tiny.run_job(finished_job)
    (tmp_path / "bad.jsonl").write_text('{"messages": []}')
    with pytest.raises(DataError):
        tiny.run_job(finished_job, f"targets.skills={tmp_path}/bad.jsonl")
    require_in_charge(running)
    tiny.run_job(finished_job, "saveEverySeconds=5", "badRows=skip")
    require_in_charge(running)


def test_a_straggler_that_was_installed_by_hand_does_not_take_the_store_back(finished_job, cli):
    shutil.copy(finished_job.parent / "targets.jsonl", finished_job.parent / "old.jsonl")
    edit_targets(finished_job)
    newest = tiny.run_job(finished_job)
    assert cli("stage", "targets", finished_job, "--set", "targets.skills=old.jsonl").exit_code == 0
    require_in_charge(newest)
    assert cli("stage", "score", finished_job, "--set", "targets.skills=old.jsonl").exit_code == 0
    assert subtasks(finished_job.parent / "store") == {"sums", "shouts", "lists"}


@pytest.mark.parametrize("until", [None, "prepare", "targets"])
def test_pull_never_gives_an_edited_target_the_earlier_ones_ranking(until, finished_job, cli, tmp_path):
    edit_targets(finished_job)
    if until:
        tiny.run_job(finished_job, until=until)
    pulled = cli("pull", finished_job, "--out", tmp_path / "out")
    assert (pulled.exit_code, "no results for skills yet" in pulled.stderr) == (3, True)
    assert not (tmp_path / "out").exists()
    assert cli("select", finished_job, "--top", 1, "--out", tmp_path / "a.jsonl").exit_code == 3

    of_store = cli("pull", finished_job.parent / "store", "--out", tmp_path / "out")
    assert (of_store.exit_code, "a later job is under way" in of_store.stderr) == (0, bool(until))
    assert subtasks(tmp_path / "out") == {"sums", "shouts", "lists"}


def test_each_of_two_jobs_on_one_store_pulls_its_own_results(finished_job, cli, tmp_path):
    tiny.write_jsonl(finished_job.parent / "other.jsonl", tiny.rows(2, "other"))
    before = tiny.score_bytes(tiny.open_run(finished_job))
    tiny.run_job(finished_job, "targets.skills=other.jsonl")
    assert cli("pull", finished_job, "--out", tmp_path / "out").exit_code == 0
    assert (tmp_path / "out" / SCORES).read_bytes() == before


def test_pull_makes_again_a_file_that_was_altered_in_the_store(finished_job, cli, tmp_path):
    path = finished_job.parent / "store" / SCORES
    before = path.read_bytes()
    path.write_bytes(before[::-1])
    assert cli("pull", finished_job, "--out", tmp_path / "out").exit_code == 0
    assert (tmp_path / "out" / SCORES).read_bytes() == before


@pytest.fixture
def weights(tmp_path, tiny_model, monkeypatch):
    """A job's own weights file, and other weights of its shape."""
    shutil.copytree(tiny_model(), tmp_path / "model")
    tiny.write_job(tmp_path, {"name": "model"}, saveEverySeconds=0)
    monkeypatch.setattr(memory, "CPU_BUDGET", 60)  # so that a shard takes several commits
    path = tmp_path / "model/model.safetensors"
    tensors = {name: -tensor for name, tensor in safetensors.numpy.load_file(path).items()}
    safetensors.numpy.save_file(tensors, tmp_path / "other", metadata={"format": "pt"})
    return path, tmp_path / "other"


@pytest.mark.parametrize("stage", ["warmup", "gradients", "targets", "activations"])
@pytest.mark.parametrize("restored_at_once", [False, True])
@pytest.mark.sweep
def test_weights_overwritten_under_a_stage_never_reach_a_commit(
    stage, restored_at_once, weights, tmp_path, monkeypatch
):
    (path, other), job_file, create = weights, tmp_path / "job.yaml", FolderStore.create
    method = "activations" if stage == "activations" else "whitened"
    job_file.write_text(f"{job_file.read_text()}methods: {method}\n")
    original, clean = path.read_bytes(), tiny.score_bytes(tiny.run_job(job_file, "store=clean"), method)

    def overwrite(data):
        with path.open("r+b") as file:
            file.write(data)

    def meddle(store, key, data):
        if key.startswith(f"commits/{stage}"):
            overwrite(other.read_bytes())
            if restored_at_once:
                overwrite(original)
        return create(store, key, data)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "create", meddle)
        with pytest.raises(LessjobError, match=r"model\.safetensors changed while the model was in use"):
            tiny.run_job(job_file)
    overwrite(original)
    assert tiny.score_bytes(tiny.run_job(job_file), method) == clean


@pytest.mark.parametrize("moment", ["before the stage", "during the load"])
def test_weights_renamed_into_place_never_reach_a_commit(moment, weights, tmp_path, monkeypatch, writes):
    (path, other), load = weights, model.load
    run = tiny.run_job(tmp_path / "job.yaml", until="warmup")
    loading._loaded.clear()

    def swapped_meanwhile(*arguments, **options):
        path.rename(tmp_path / "ours")
        other.rename(path)
        loaded = load(*arguments, **options)
        (tmp_path / "ours").rename(path)
        return loaded

    if moment == "before the stage":
        other.rename(path)
    else:
        monkeypatch.setattr(model, "load", swapped_meanwhile)
    writes.clear()
    with pytest.raises(LessjobError, match=r"model\.safetensors (is not what|changed while)"):
        do_unit(run, "gradients", 0)
    assert {key for _, key in writes} == {"lessjob-store"}


@pytest.mark.parametrize(
    ("override", "said"),
    [
        ("heldout=new.jsonl", "heldout is new or edited"),
        ("targets.x=missing.jsonl", "missing.jsonl: no such file"),
        ("targets.skills=new.jsonl", "targets.skills is new or edited"),
        ("pool=new.jsonl", "pool is new or edited"),
        ("data.traitField=kind", "no such file"),
        ("lora.r=2", "lora.r (was 4, now 2)"),
        ("model.name=./typo", "has no config.json"),
        ("store=elsewhere", "the store is named already"),
    ],
)
def test_an_override_of_a_stored_job_that_cannot_be_obeyed_is_refused(
    override, said, job_file, cli, tmp_path, monkeypatch
):
    tiny.run_job(job_file)
    monkeypatch.chdir(tmp_path)
    tiny.write_jsonl("new.jsonl", tiny.rows(3))
    (tmp_path / "pool.jsonl").unlink()
    refused = cli("select", "store", "--target", "skills", "--top", 3, "--out", "a.jsonl", "--set", override)
    assert (refused.exit_code, (tmp_path / "a.jsonl").exists()) == (3, False)
    assert said in refused.stderr


def test_an_override_of_a_stored_job_is_obeyed_where_it_can_be(finished_job, cli, monkeypatch):
    monkeypatch.chdir(finished_job.parent)
    tiny.write_jsonl("held.jsonl", tiny.rows(3))
    tiny.run_job(finished_job, "heldout=held.jsonl", until="prepare")
    tiny.run_job(finished_job)
    assert len(lessjob.select("store", "100%")) == 12
    assert len(lessjob.select("store", "100%", overrides=["heldout=held.jsonl"])) == 9
    assert "by bm25" in lessjob.select("store", 1, overrides=["method=bm25"]).describe()
    assert "no use for --set" in cli("verify", "store", "--set", "store=other").stderr


@pytest.mark.parametrize(
    "change",
    [
        "pool=v2/pool.jsonl",
        "pool=../v2/pool.jsonl",
        "targets.skills=v2/targets.jsonl",
        "model.name=./v2/model",
    ],
)
@pytest.mark.parametrize("moved", [False, True])
def test_a_new_path_with_an_old_name_is_not_taken_for_the_stored_input(change, moved, job_file, finished_job):
    job = finished_job if moved else job_file
    tiny.run_job(job_file, until="prepare")
    with pytest.raises((DataError, ModelError), match=r"no such file|no config\.json"):
        tiny.open_run(job, change)


def test_a_pushed_job_may_lose_its_files_but_not_mistype_them(tmp_path, tiny_model, bucket, cli):
    job_file = tiny.write_job(tmp_path, tiny_model(), store=bucket)
    assert cli("push", job_file, "--out", tmp_path / "pushed.yaml").exit_code == 0
    tiny.run_job(tmp_path / "pushed.yaml", until="prepare")
    (tmp_path / "pool.jsonl").unlink()
    assert tiny.open_run(job_file).prepared
    assert cli("push", job_file, "--out", tmp_path / "b.yaml", "--set", "pool=v2/pool.jsonl").exit_code == 3


def test_a_mended_reader_reads_the_inputs_again_and_keeps_the_features_of_equal_rows(
    finished_job, monkeypatch, writes, cli
):
    before = tiny.score_bytes(tiny.open_run(finished_job))
    for module in (settings, prepare, sys.modules["lessjob.run.opening"], sys.modules["lessjob.run.rows"]):
        monkeypatch.setattr(module, "READER", 99)
    monkeypatch.setattr(inputs.set_key, "__defaults__", (99,))
    assert tiny.open_run(finished_job).prepared  # none of its rows is read in another way
    monkeypatch.setattr("lessjob.run.rows._VERDICTS", {})
    monkeypatch.setattr("lessjob.data.mends.may_differ", lambda *_: True)
    assert "read by an earlier reader" in cli("status", finished_job.parent / "store").stderr
    assert not tiny.open_run(finished_job).prepared

    run = tiny.run_job(finished_job)
    assert (
        run.pool.manifest.settings["reader"]
        == run.rows(run.scored_keys()[0]).manifest.settings["reader"]
        == 99
    )
    assert not [key for _, key in writes if key.startswith(("commits/gradients", "commits/warmup"))]
    assert tiny.score_bytes(run) == before
    assert "earlier reader" not in cli("status", finished_job.parent / "store").stderr


def test_a_pod_with_other_code_does_no_work(job_file, cli, tmp_path):
    for command in (["stage", "prepare"], ["run"], ["curate"]):
        refused = cli(*command, job_file, "--code=0123456789abcdef")
        assert (refused.exit_code, "holds other code" in refused.stderr) == (3, True)
    assert not (tmp_path / "store").exists()
    assert cli("stage", "prepare", job_file, f"--code={code_digest()}").exit_code == 0


def test_a_selected_row_that_was_cut_says_so(job_file, tmp_path, cli):
    pool = tiny.rows(4)
    pool[1]["messages"][1]["content"] += " OTTER" * 60
    tiny.write_jsonl(tmp_path / "pool.jsonl", pool)
    run = tiny.run_job(job_file, "maxSeqLen=100", "methods=[bm25]")
    cli("select", tmp_path / "store", "--top", 4, "--out", tmp_path / "a.jsonl")
    provenance = json.loads((tmp_path / "a.provenance.json").read_text())
    for lines in (provenance["rows"], tiny.score_lines(run, "bm25")):
        assert [line["less_id"] for line in lines if line["truncated"]] == ["row-001"]


def test_a_store_still_selects_for_a_set_that_its_last_job_dropped(finished_job):
    expected = lessjob.select(finished_job, 3).ids
    tiny.write_jsonl(finished_job.parent / "later.jsonl", tiny.rows(2, "later"))
    tiny.run_job(finished_job, "targets={later: later.jsonl}")
    assert lessjob.select(finished_job.parent / "store", 3, target="skills").ids == expected
    assert lessjob.select(finished_job.parent / "store", 3).describe().startswith("later:")


@pytest.mark.parametrize("before", ["prepare", "gradients"])
def test_a_target_edited_during_a_run_is_named(before, job_file, cli, monkeypatch, tmp_path):
    def run_locally(run, stages):
        for stage in stages:
            if stage.name == before:
                edit_targets(job_file)
            tiny.run_stages(worker_of(run, job_file), [stage])

    with monkeypatch.context() as patch:
        patch.setattr(local, "run_locally", run_locally)
        stopped = cli("run", job_file)
    assert (stopped.exit_code != 0, stopped.stdout) == (True, "")
    assert f"error: {tmp_path}/targets.jsonl changed" in stopped.stderr
    assert tiny.score_lines(tiny.run_job(job_file))[0]["per_subtask"].keys() == {"all"}


@pytest.mark.parametrize("chain", ["gradients/epoch1/shard0", "warmup"])
def test_a_damaged_manifest_blocks_only_what_needs_it(chain, finished_job, cli, tmp_path):
    store = finished_job.parent / "store"
    max((store / "commits" / chain).iterdir()).write_bytes(b"")
    for argument in (finished_job, store):
        shown = cli("status", argument)
        assert (shown.exit_code, "is not a manifest" in shown.stderr) == (0, True)
        assert "score finished" in " ".join(shown.stdout.split())
        assert cli("pull", argument, "--out", tmp_path / "out").exit_code == 0
        assert (tmp_path / "out" / SCORES).read_bytes() == (store / SCORES).read_bytes()
    assert cli("verify", store).exit_code == 3


def test_a_gradients_unit_reads_few_of_a_long_warmups_commits(tmp_path, tiny_model, monkeypatch):
    recipe = {"fraction": 1, "batchSize": 1}
    job_file = tiny.write_job(tmp_path, tiny_model(), pool_rows=64, warmup=recipe, saveEverySeconds=0)
    assert tiny.run_job(job_file, until="warmup").heads["warmup"].number == 127
    get, read = FolderStore.get, []
    monkeypatch.setattr(FolderStore, "get", lambda store, key: read.append(key) or get(store, key))
    do_unit(run := tiny.open_run(job_file), "gradients", 0)
    assert len([key for key in read if key.startswith("commits/warmup")]) < 20
    assert {epoch: commit.meta["step"] for epoch, commit in run.checkpoints().items()} == {1: 64, 2: 128}


@pytest.mark.parametrize("stage", ["prepare", "score"])
@pytest.mark.sweep
def test_a_full_temporary_folder_is_named(stage, job_file, tmp_path, monkeypatch):
    """A limit on the size of files stands in for the full disk."""

    def limit():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))

    run = tiny.run_job(job_file, "methods=[bm25]")
    run.store.delete("results/skills/published.json")
    if stage == "prepare":
        tiny.write_jsonl(tmp_path / "targets.jsonl", tiny.rows(20, "edited"))
        claim(run := tiny.open_run(job_file, "methods=[bm25]"))
    (tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(tmp_path / "scratch"))
    command = ["stage", stage, job_file, "--set=methods=[bm25]", f"--request={run.request}"]
    done = subprocess.run(
        [sys.executable, "-B", "-m", "lessjob", *command], capture_output=True, text=True, preexec_fn=limit
    )
    assert (done.returncode, "Traceback" in done.stderr) == (1, False)
    assert f"error: {tmp_path}/scratch: File too large. Free some space there, or set TMPDIR" in done.stderr


def test_a_key_that_the_job_leaves_out_has_the_stores_value(finished_job, writes, cli):
    run = tiny.run_job(finished_job, "lora=null", "warmup.epochs=null", "features={seed: 0}")
    assert (run.job.lora.r, run.job.warmup.epochs, run.job.features.dim) == (4, 2, 512)
    assert not [key for _, key in writes if key.startswith("objects/")]
    with pytest.raises(ChangedError, match=r"lora\.r \(was 4, now 64\)"):
        tiny.open_run(finished_job, "lora.r=64")


@pytest.mark.parametrize("indexes", [3, 16])
def test_a_job_that_helm_sized_without_the_store_still_does_every_unit(indexes, job_file, cli):
    tiny.run_job(job_file, until="warmup")
    for index in range(indexes):
        assert cli("stage", "gradients", job_file, "--index", index, "--of", indexes).exit_code == 0
    assert not tiny.missing(tiny.open_run(job_file), "gradients")
