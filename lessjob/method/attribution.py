"""Split a row's gradient score among its tokens.

A layer's gradient is a sum over positions, of its output gradient times its input there. A feature is linear
in the gradient, once `infadam`'s denominator is held at the row's own. So the product of a feature with a
direction is a sum over positions too, and one backward pass gives every term. A position's term is given to
the token that it predicts.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lessjob.method.batching import Row
from lessjob.method.features import Batch, Featurer, mixing
from lessjob.method.gradients import RowGradients
from lessjob.method.influence import Floats
from lessjob.method.memory import Batcher


def by_token(
    featurer: Featurer,
    gradients: RowGradients,
    batcher: Batcher,
    row: Row,
    aims: Sequence[tuple[str, Floats]],
) -> tuple[Batch, Floats]:
    """A row's features and, for each method and direction in `aims`, the terms: [aims, sides, tokens]."""
    weights, terms = mixing([row])[0], dict[torch.device, Tensor]()
    directions = [torch.from_numpy(direction) for _, direction in aims]

    def watch(name: str, left: Tensor, right: Tensor) -> None:
        left, right = left.float() * weights.to(left.device)[:, None, None], right.float()
        g, formula, found = torch.bmm(left.mT, right).sum(0), featurer.formulas[name], []
        for (method, _), direction in zip(aims, directions, strict=True):
            spread = featurer.sketch.spread(direction.to(g.device), formula.shift, g.numel())
            found.append((left @ (formula.slope(method, g.flatten()) * spread).view_as(g) * right).sum(-1))
        terms[g.device] = torch.stack(found) + terms.get(g.device, 0)

    gradients.watch = watch
    features = featurer.launch_batch(gradients, batcher.batch_at([row], 0)).wait_for_features()
    total = torch.stack([own.cpu() for own in terms.values()]).sum(0)
    return features, torch.nn.functional.pad(total[..., :-1], (1, 0)).numpy()
