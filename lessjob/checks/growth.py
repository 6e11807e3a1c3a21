"""What `plan` says of a pool that differs from those that the store holds."""

from collections.abc import Iterator, Mapping

from lessjob.run.drift import MAX_DRIFT, STATISTICS_NAMES, PassAssignment
from lessjob.run.inputs import POOL
from lessjob.run.run import Run
from lessjob.stages.table import stages_of
from lessjob.store import layout
from lessjob.store.layout import PassName


def describe_growth(
    run: Run, row_count: int, assignments: Mapping[PassName, PassAssignment]
) -> Iterator[str]:
    """Yield a line for each of the job's passes over an edited pool: its new rows, or why it is redone."""
    if (chain := run.chain_of(POOL)) == layout.POOL:
        return
    stage_names = {stage.name for stage in stages_of(run.job)}
    for pass_name, assignment in assignments.items():
        if pass_name not in stage_names:
            continue
        if assignment.is_refit:
            yield f"{assignment.describe_refit(pass_name)}."
            continue
        new_row_count = assignment.segment_sizes.get(chain, 0)
        line = f"Of the pool's {row_count:,} rows, {new_row_count:,} are new to `{pass_name}`."
        if assignment.drift:
            line += (
                f" Drift since {STATISTICS_NAMES[pass_name]}: {assignment.drift:.0%} (limit {MAX_DRIFT:.0%})."
            )
        yield line
