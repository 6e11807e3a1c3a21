"""`activations` and `combined`: only the tokens of the passage that a row was scored by have a part."""

from collections.abc import Sequence

import numpy as np
import torch

from lessjob.compute.activations import read_whitening
from lessjob.compute.loading import load_lower_half
from lessjob.explaining.parts import Parts, Query, Subject
from lessjob.method.influence import views
from lessjob.method.windows import PassageReader
from lessjob.store import layout
from lessjob.store.chain import read_file


def explain(subject: Subject, questions: Sequence[Query]) -> dict[Query, Parts]:
    run, scores, pool = subject.run, subject.scores("activations"), subject.pool
    positions = sorted({question.row for question in questions})
    half = load_lower_half(run)
    whitening = read_whitening(run, run.heads[run.whitening_chain], half)
    aims = views(read_file(run.store, run.heads[run.get_directions_chain(subject.key)], layout.AIMS))[0]
    assert scores.passages is not None
    found = {}
    for position, row in zip(positions, pool.read_full_rows(positions), strict=True):
        readers = [PassageReader(half, side, pool.window_size) for side in row.sides]
        for q in (question for question in questions if question.row == position):
            tokens, weights = np.zeros((len(row.sides), max(map(len, row.sides)))), subject.weights(q.column)
            by_target, (best, other) = np.zeros(len(weights)), scores.passages[position, :, q.column].tolist()
            signed = (
                [(1, best), (-1, ~other)]
                if row.rejected
                else [(1 if subject.pool.index.wanted[position] else -1, best)]
            )
            for number, (sign, start) in enumerate(signed):
                window = whitening(readers[number].read_states(start))
                shares = (window / torch.linalg.norm(window.sum(0))).cpu().numpy()  # of a unit vector
                terms = shares @ aims["directions"][q.column]
                gain = sign * abs(terms.sum())  # the score is the cosine's signed square
                tokens[number, start : start + len(terms)] = gain * terms
                by_target += (
                    gain * weights * (aims["means"] @ shares.sum(0)) / np.linalg.norm(weights @ aims["means"])
                )
            own = float(scores.influence[position, q.column])
            beside = {"what its length would give by chance": own - tokens.sum()}
            if q.method == "combined":  # a z-score of those, and one of its rank by `whitened`
                column = scores.influence[:, q.column].astype(float)
                spread, centre = column.std() or 1, column.mean()
                beside = {
                    name: part / spread for name, part in (beside | {"the pool's mean": -centre}).items()
                }
                beside["its rank by whitened"] = subject.score(q) - (own - centre) / spread
                tokens, by_target = tokens / spread, by_target / spread
            found[q] = Parts(list(subject.pieces(row, tokens)), by_target, beside_both=beside)
    return found
