"""Trials of `evaluate` that train on one model at once. A CPU trains one at a time unless it is patched."""

import json

import pytest

from lessjob.compute import training
from lessjob.evaluation import trials
from lessjob.method.training import Backward
from tests import ranked, tiny

OVERRIDES = (*ranked.EVALUATE, "evaluate.top=[2, 5]", "saveEverySeconds=0")


class Killed(BaseException):
    pass


def run_worker(cli, job_file):
    tiny.run_job(job_file, *OVERRIDES)
    options = [f"--set={override}" for override in OVERRIDES]
    result = cli("stage", "evaluate", job_file, "--index", 0, "--of", 1, *options)
    assert result.exit_code == 0, result.output


def read_losses(job_file):
    evaluation = json.loads((job_file.parent / "store/results/skills/evaluation.json").read_text())
    arms = [arm for comparison in evaluation["comparisons"] for arm in comparison["arms"]]
    return [loss for arm in arms for loss in arm["metrics"]["loss"]["seeds"]]


def test_joint_trials_match_separate_ones_and_resume_after_a_kill(
    cli, tmp_path, tmp_path_factory, tiny_model, monkeypatch
):
    separate, joint = (ranked.copy(tmp_path / name, tmp_path_factory, tiny_model) for name in ("a", "b"))
    saved_steps, stack_sizes, kill_points = [], [], []
    record_step, run_step = training._ActiveTask.record_step, Backward.__call__

    def count_step(task, loss):
        if len(saved_steps) in kill_points:
            kill_points.clear()
            raise Killed
        saved_steps.append(loss)
        record_step(task, loss)

    monkeypatch.setattr(training._ActiveTask, "record_step", count_step)
    run_worker(cli, separate)
    expected_step_count = len(saved_steps)

    saved_steps.clear()
    kill_points.append(7)  # within a joint step, so that the trials resume from different steps
    monkeypatch.setattr(trials, "get_max_stack_size", lambda _: 5)
    monkeypatch.setattr(Backward, "__call__", lambda self, s: stack_sizes.append(len(s)) or run_step(self, s))
    with pytest.raises(Killed):
        run_worker(cli, joint)
    run_worker(cli, joint)
    assert max(stack_sizes) == 5
    assert len(saved_steps) == expected_step_count
    assert read_losses(joint) == pytest.approx(read_losses(separate), rel=1e-5)
    assert len(set(read_losses(joint))) == 8
