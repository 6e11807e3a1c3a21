"""Copy what a job has so far from its store to a directory."""

from collections.abc import Iterator

from lessjob.errors import NotReadyError
from lessjob.log import log
from lessjob.results.publishing import Publication, read_receipt
from lessjob.run.format1 import SCORES
from lessjob.run.inputs import POOL
from lessjob.run.opening import earlier_runs
from lessjob.run.outputs import list_result_files
from lessjob.run.run import Run
from lessjob.store import layout
from lessjob.store.chain import read_file
from lessjob.store.outputs import OutputDirectory


def pull(run: Run, output_directory: OutputDirectory, *, checkpoints: bool) -> Iterator[str]:
    """Yields the prefix of each directory once it is whole.

    A set that the job has dropped is copied as the last job to finish with it had it. A set that it still
    has is never taken from another job.
    """
    output_directory.check_keys(list_result_files(run.job))
    owners = dict.fromkeys(run.job.targets, run)
    run.heads.require_intact("scores/", SCORES)
    if layout.JOB not in run.heads.damaged:
        for earlier in earlier_runs(run.heads):
            if earlier.keys[POOL] == run.keys[POOL]:
                owners = dict.fromkeys(earlier.job.targets, earlier) | owners
    adapters, outdated = dict[str, str](), []
    for name, owner in sorted(owners.items()):
        if not (publication := Publication(owner, name)).exists:
            log.warning("there are no results yet", set=name)
            outdated += (
                [name] if read_receipt(run.store, name) or read_receipt(output_directory, name) else []
            )
            continue
        if lacking := [method for method in owner.job.methods if method not in publication.methods]:
            log.warning("some methods have no results yet", set=name, methods=", ".join(lacking))
        publication.pull(output_directory)
        yield publication.folder
        for comparison in publication.evaluations:
            adapters |= comparison.meta["adapters"]
    if checkpoints:
        kept = {
            f"warmup/{layout.checkpoint_name(epoch)}": commit for epoch, commit in run.checkpoints().items()
        }
        kept |= {path: run.require(chain, "evaluate") for path, chain in adapters.items()}
        for path, commit in kept.items():
            for file in commit.files.keys() & layout.PULLED:
                output_directory.put(f"{path}/{file}", read_file(run.store, commit, file))
            yield path
    if outdated:
        raise NotReadyError(
            f"This job has no results for {', '.join(outdated)} yet. Those under that name are of "
            "other inputs or methods, and were not copied. Use `lessjob run` first."
        )
