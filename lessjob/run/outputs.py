"""The local paths that a job reads, which no output may replace or add to."""

import glob
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from lessjob.curation.release.reading import CHAT, MANIFEST, ROWS
from lessjob.errors import JobError
from lessjob.job.base import is_remote
from lessjob.job.curation import Curation
from lessjob.job.file import load
from lessjob.job.ranking import Job
from lessjob.run.inputs import IMPORTED, MODEL, inputs_of, locations
from lessjob.store.outputs import ProtectedInputs

# One file of each kind that a run writes to its store.
_STORE_FILES = (
    "commits/job/000000.json",
    "commits/prepare/pool/000000.json",
    "objects/prepare/pool/000000-0-part0.given.jsonl",
    "objects/prepare/pool/000000-0-index.json",
)
_RESULT_FILES = (
    "card.json",
    "duplicates.jsonl",
    "evaluation.json",
    "passages.jsonl",
    "report.html",
    "skipped.jsonl",
    "{method}/rankings/by_balanced.txt",
    "{method}/scores/diagnostics.json",
    "{method}/scores/scores.jsonl",
)
# What is read in a directory input: a model, a checkpoint, a release, a saved dataset or another store.
_DIRECTORY_CONTENTS = ("*", "*/state.json", "*/*.arrow", "commits/**", "objects/**")


def protect_inputs(jobs: Iterable[Job | Curation], job_file: Path | None = None) -> ProtectedInputs:
    """Collect the paths that no output of `jobs` may have.

    Args:
        jobs: Jobs or curations, whose inputs and committed work are protected.
        job_file: The file that they were read from, if any.

    Returns:
        The object that checks an output's path.
    """
    patterns, jobs = [], list(jobs)
    if job_file and job_file.is_file():  # a pipe cannot be read again
        patterns.append(("the job's inputs: it is the job file", str(job_file.absolute())))
        with suppress(JobError):  # `--set` may have replaced an input that the file still names
            jobs.append(load(type(jobs[0]), job_file))
    for job in jobs:
        patterns += _list_input_patterns(job)
        directories = ("commits", "objects", "inputs", "cache")
        patterns += [("the store's commits", f"{job.store}/{name}/**") for name in directories]
    return ProtectedInputs(patterns)


def list_result_files(job: Job) -> list[str]:
    """Return a file of each kind under `results/`, relative to the store or to `pull`'s output directory."""
    return [
        f"results/{target}/{name.format(method=method)}"
        for target in job.targets
        for method in job.methods
        for name in _RESULT_FILES
    ]


def check_store_location(job: Job | Curation) -> None:
    """Raise `JobError` if a file that a run writes to a local store would be one of the job's inputs."""
    if is_remote(job.store):
        return
    protected = ProtectedInputs(_list_input_patterns(job))
    names = (MANIFEST, ROWS, CHAT) if isinstance(job, Curation) else (*_STORE_FILES, *list_result_files(job))
    for name in dict.fromkeys(names):
        if description := protected.find_conflict(Path(job.store, name)):
            raise JobError(
                f"store: files that lessjob writes to {job.store}, such as {name}, would be among "
                f"{description}. Move the store, or narrow that pattern."
            )


def _list_input_patterns(job: Job | Curation) -> Iterator[tuple[str, str]]:
    for key, location in _list_inputs(job):
        description = f"the job's inputs ({key}: {location})"
        if key == IMPORTED or Path(location).is_dir():  # a glob of checkpoints names directories
            directory = location.rstrip("/")
            if key == IMPORTED and glob.has_magic(directory):
                yield description, f"{directory}/**"
            names = ("*",) if key.endswith(MODEL) else _DIRECTORY_CONTENTS
            yield from ((description, f"{directory}/{name}") for name in names)
        yield description, location


def _list_inputs(job: Job | Curation) -> Iterator[tuple[str, str]]:
    """Yield the job file's key and the location of each input."""
    if isinstance(job, Curation):
        yield from (("sources, policy or a release", location) for location in job.local_inputs())
        return
    for key, spec in inputs_of(job).items():
        yield from ((key, location) for _, location in locations(spec))
    if model := job.trained_model:
        if not model.on_hub:
            yield f"evaluate.{MODEL}", model.name
        if model.template_file:
            yield "evaluate.model.chatTemplate", model.template_file
