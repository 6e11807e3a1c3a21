"""`evaluate.model`: a model that is trained on rows which another one selected."""

import functools
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from lessjob.data.example import BadRow, DataFile
from lessjob.job.model import Model
from lessjob.log import log
from lessjob.method.batching import Row
from lessjob.run.inputs import template_digest
from lessjob.run.rows import StoredRows
from lessjob.run.run import Run
from lessjob.store import layout, models
from lessjob.store.base import scratch
from lessjob.store.chain import Chain
from lessjob.store.manifest import fingerprint

if TYPE_CHECKING:
    from lessjob.data.encode import Encoder


def key_of(run: Run) -> str | None:
    """What tells it from another. A hub model is known by its name, and its first use pins its commit."""
    if not (model := run.job.trained_model):
        return None
    name = model.name if model.on_hub else models.pin(model, run.inputs.digest).name
    template = template_digest(run.inputs.template(model))
    precision = [model.precision] if model.precision else []  # without it, the key is as in earlier stores
    return fingerprint([name, model.revision, model.dtype, template, model.template_args, *precision])[:16]


def check(run: Run) -> None:
    """A mistyped name shouldn't wait for the ranking to show."""
    model = run.job.trained_model
    if model and not run.finished(f"{layout.TRAINED_MODELS}{key_of(run)}"):
        models.pin(model, run.inputs.digest)


class Trainee:
    def __init__(self, run: Run, model: Model, key: str, dtype: str) -> None:
        """The first to come commits the pin and the `dtype`, and the others take those."""
        chain = Chain(run.store, layout.TRAINED_MODELS + key)
        if not chain.finished:
            pin = models.pin(model, run.inputs.digest)
            chain.commit(meta={"pin": asdict(pin), "dtype": dtype, "digests": run.inputs.seen})
        self._run, self.model, self.commit = run, model, chain.commits[-1]
        self.pin, self.dtype = models.Pin(**self.commit.meta["pin"]), str(self.commit.meta["dtype"])

    def rows(self, stored: StoredRows, positions: Sequence[int]) -> dict[int, Row]:
        """By position, in this model's template and tokens. One that it can't take is left out, and named."""
        from lessjob.data.read import read_examples

        found = {}
        with scratch() as folder:
            (path := folder / "rows.jsonl").write_bytes(b"\n".join(stored.given(positions)))
            items = read_examples([DataFile("rows", path)], self._encoder, self._run.job.data)
            for position, item in zip(positions, items, strict=True):
                name = stored.index.ids[position]
                if isinstance(item, BadRow):
                    log.warning("evaluate.model can't take a row", id=name, because=item.reason)
                else:
                    other = Row(name, item.rejected.tokens, item.rejected.mask) if item.rejected else None
                    found[position] = Row(name, item.tokens, item.mask, other)
        return found

    @functools.cached_property
    def _encoder(self) -> "Encoder":
        from lessjob.run.reading import encoder_for

        folder = models.fetch(self.model, self.pin, weights=False)
        return encoder_for(self._run.job, self.model, folder, self._run.inputs.template(self.model))
