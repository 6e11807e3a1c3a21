"""A commit's manifest: the small object whose existence makes the commit."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, Self

from pydantic import BaseModel, ConfigDict

from lessjob.errors import CorruptError, StoreError

FORMAT = 2

# Settings that came after the first commits were made: the settings that they are recorded beside, and
# the value that work without them was made with. A new key of the job file needs a line here.
LATER_SETTINGS: dict[str, tuple[set[str], Any]] = {
    "reader": ({"pool"}, 1),
    "lora.layers": ({"lora.r"}, 1.0),
    "use of warmup.from": ({"lora.r"}, False),
    "features.checkpoints": ({"features.dim"}, "all"),
    "model.precision": ({"model.dtype"}, None),
    "features.bits": ({"features.dim", "features.shards"}, 16),
}


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def canonical(value: Any) -> bytes:
    """JSON with one spelling per value."""
    return json.dumps(value, sort_keys=True, ensure_ascii=False, allow_nan=False).encode()


def fingerprint(value: Any) -> str:
    return sha256(canonical(value))


def differences(stored: Mapping[str, Any], wanted: Mapping[str, Any]) -> dict[str, tuple[Any, Any]]:
    """The stored and the wanted value at each dotted path of `wanted` where the two differ."""
    found: dict[str, tuple[Any, Any]] = {}
    for key, ours in wanted.items():
        theirs = stored.get(key)
        if isinstance(ours, Mapping) and isinstance(theirs, Mapping):
            inner = differences(theirs, dict.fromkeys(theirs) | dict(ours))
            found |= {f"{key}.{path}": values for path, values in inner.items()}
        elif ours != theirs:
            found[key] = (theirs, ours)
    return found


class File(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    key: str
    size: int
    sha256: str


class Manifest(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    format: int = FORMAT
    chain: str
    number: int
    previous: str | None  # the digest of commit number − 1
    inputs: dict[str, str]  # the `ref` and digest of each commit that this work was made from
    settings: dict[str, Any]  # the job keys, dotted, that this work depends on
    files: dict[str, File]
    meta: dict[str, Any]
    done: int
    total: int
    rolling: bool  # the files are deleted once later commits make them needless
    time: float  # when it was made, in Unix seconds
    seconds: float  # how long its maker worked since it last committed or resumed
    digest: str = ""  # of the stored fields, so that the newest manifest of a chain can be checked too

    @property
    def final(self) -> bool:
        return self.done >= self.total

    @property
    def ref(self) -> str:
        return f"{self.chain}/{self.number}"

    def encode(self) -> bytes:
        body = self.model_dump(exclude={"digest"})
        return canonical({**body, "digest": fingerprint(body)})

    @classmethod
    def decode(cls, data: bytes, url: str) -> Self:
        try:
            body = json.loads(data)
            if body["format"] > FORMAT:
                raise StoreError(
                    f"{url} has format {body['format']}; this lessjob reads up to {FORMAT}. Upgrade lessjob."
                )
            manifest = cls.model_validate(body)
            intact = body.pop("digest") == fingerprint(body)
        except (ValueError, KeyError, TypeError) as error:
            raise CorruptError(f"{url} is not a manifest. Restore it from a backup.") from error
        if not intact:
            raise CorruptError(f"{url} does not match its own digest. Restore it from a backup.")
        for key, (beside, value) in LATER_SETTINGS.items():
            if beside <= manifest.settings.keys():
                manifest.settings.setdefault(key, value)
        return manifest


def lineage(*manifests: Manifest) -> dict[str, str]:
    """The `inputs` of work that is made from these commits."""
    return {manifest.ref: manifest.digest for manifest in manifests}
