"""card.json: what a set's results were made from, for when they have left their store."""

import time
from typing import Any

from lessjob import __version__
from lessjob.run.inputs import CONTROL, HELDOUT, POOL, target_label
from lessjob.run.run import Run
from lessjob.store.manifest import FORMAT


def card(run: Run, set_name: str) -> dict[str, Any]:
    job, label = run.job, target_label(set_name)
    commits = {m: commit for m in job.methods if (commit := run.scores_commit(run.keys[label], m))}
    stored, made = (
        run.stored_settings,
        [head.meta for _, head in sorted(run.heads.items()) if "weights" in head.meta],
    )
    recipe = job.model_dump(
        mode="json", include={"seed", "max_seq_len", "data", "features"}, exclude_none=True
    )
    if warmup := run.heads.get(run.warmup_chain):
        own = (
            {"from": warmup.settings["warmup.from"]}
            if run.imported
            else job.warmup.model_dump(exclude_none=True)
        )
        recipe |= {"lora": run.lora.model_dump(exclude_none=True), "warmup": own}
        recipe["features"]["checkpoints"] = run.scored_epochs

    def described(name: str) -> dict[str, Any]:
        rows = run.heads[run.chain_of(name)]
        digest = rows.settings[POOL] if name == POOL else run.keys[name]
        return {"digest": digest, "rows": rows.meta["counts"]["rows"], "files": rows.meta.get("files")}

    return {
        "run": job.name,
        "set": set_name,
        "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(max(c.time for c in commits.values()))),
        "method": run.method,
        "model": {
            "name": job.model.name if job.model.on_hub else job.model.name.rpartition("/")[2],
            "revision": run.pin.revision,
            "files": run.pin.files,
            "dtype": stored.get("model.dtype"),
            "precision": stored.get("model.precision"),
            "chatTemplate": stored.get("model.chatTemplate"),
            "templateArgs": job.model.template_args,
        },
        "recipe": recipe,
        "inputs": {name: described(name) for name in (POOL, label, CONTROL, HELDOUT) if name in run.keys},
        "versions": {
            "lessjob": __version__,
            "format": FORMAT,
            "reader": run.pool.manifest.settings["reader"],
            "methods": {method: commit.meta.get("version", 1) for method, commit in commits.items()},
            **{
                library: sorted({meta["libraries"][library] for meta in made})
                for library in ("torch", "transformers")
            },
        },
    }
