"""Windows of a token sequence that is longer than `maxSeqLen`."""

import numpy as np
from numpy.typing import NDArray


def get_window_indices(position: int, sequence_length: int, window_size: int) -> NDArray[np.intp]:
    """Return the token indices of the window that has half of `window_size` as context before `position`.

    Every window begins with the sequence's first token, which models use as an attention sink.
    """
    start = max(0, position - window_size // 2)
    indices = np.arange(start, min(sequence_length, start + window_size))
    indices[0] = 0
    return indices
