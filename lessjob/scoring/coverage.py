"""Which pool rows a method scored without reading all of their tokens."""

import numpy as np
from numpy.typing import NDArray

from lessjob.run.run import Run
from lessjob.scoring.scorer import scorers_of


def find_partially_read_rows(run: Run, method: str) -> NDArray[np.bool_]:
    """Find the rows of `run.pool` whose score by `method` does not cover the whole row.

    Args:
        run: A run whose pool is prepared.
        method: A method's name. One that combines other methods inherits their partially read rows.

    Returns:
        A boolean mask with one element per pool row.
    """
    stage_names = {name for scorer in scorers_of([method]) for name in scorer.needs}
    if "gradients" in stage_names or ("activations" in stage_names and not run.pool.stores_full_sequences):
        return np.array(run.pool.whole_index.truncated, bool)
    if "activations" in stage_names:
        return np.array(run.pool.index.exceeds_token_limit, bool)
    return np.zeros(len(run.pool), bool)
