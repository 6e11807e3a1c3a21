"""The model and its checkpoints."""

import gc
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import torch
import transformers
from transformers import PreTrainedModel

from lessjob.compute.placing import choose_gpus, require_host_memory, stored_shapes
from lessjob.data.tokens import load_tokenizer
from lessjob.job.model import Model
from lessjob.job.ranking import Lora
from lessjob.log import log
from lessjob.method import devices, fp8, model
from lessjob.method.activations import LowerHalf
from lessjob.method.checkpoint import BETAS, Checkpoint
from lessjob.method.footprint import BatchShape, Footprint
from lessjob.method.kernels import kernels
from lessjob.method.lora import coverage, target_layers, with_usual_targets
from lessjob.method.network import Network
from lessjob.method.preflight import Differences, check_compiled_states, preflight
from lessjob.run.run import Run
from lessjob.store import Store, layout, models
from lessjob.store.chain import Chain, read_file
from lessjob.store.layout import ADAM, ADAPTER
from lessjob.store.manifest import Manifest


class Base(NamedTuple):
    """A model to load: the job's, or the one that `evaluate` trains in its place."""

    model: Model
    pin: models.Pin
    dtype: str


class Loaded(NamedTuple):
    subject: Network | LowerHalf
    files: models.LocalCopy
    about: dict[str, Any]  # what each commit that is made with it records
    differences: Differences


_loaded: dict[Any, Loaded] = {}  # at most one: a local worker keeps it from one unit of work to the next


def chosen_dtype(spec: Model) -> str:
    return model.default_dtype() if spec.dtype == "auto" else spec.dtype


def dtype_of(run: Run, chain: str) -> str:
    """The type of the model's weights for work that is made from `chain`: its own, or else the store's."""
    pinned = run.stored_settings | (run.heads[chain].settings if chain in run.heads else {})
    return str(pinned.get("model.dtype", chosen_dtype(run.job.model)))


def own_base(run: Run, chain: str = layout.WARMUP) -> Base:
    return Base(run.job.model, run.pin, dtype_of(run, chain))


def configure_compilation(subject: Network | LowerHalf, spec: Model, token_count: int) -> None:
    subject.configure_compilation(token_count if spec.compile else 0)


def load_network(
    run: Run, lora: Lora | None = None, base: Base | None = None, *, token_count: int = 0
) -> Network:
    """By default the job's model, with the adapter that its checkpoints are of.

    `token_count` is the size of the whole stage, which decides whether its passes are compiled.
    """
    base = base or own_base(run)
    network = cast(Network, _load(run, base, lora or run.lora))
    configure_compilation(network, base.model, token_count)
    return network


def load_lower_half(run: Run, *, token_count: int = 0) -> LowerHalf:
    """A process that holds the whole model uses that. `token_count` is as for `load_network`."""
    if run.finished(run.warmup_chain) and _key(run, own_base(run), run.lora) in _loaded:
        (network := load_network(run)).adapter.initialise(0)  # a new adapter changes nothing
        half = LowerHalf(network.model, whole=True)
    else:
        half = cast(LowerHalf, _load(run, own_base(run, run.whitening_chain), None))
    configure_compilation(half, run.job.model, token_count)
    if half.is_compiled:
        check_compiled_states(half, run.pool.rows([0])[0])
    return half


def _key(run: Run, base: Base, lora: Lora | None) -> tuple[Any, ...]:
    """It begins with the name under which commits record the weights' digest."""
    pin = base.pin
    name = "weights" if pin == run.pin else f"weights of {pin.name} {pin.revision}"
    return (
        name,
        base.model.name,
        pin.name,
        pin.revision,
        base.dtype,
        base.model.precision,
        lora and (lora.model_dump_json(), run.began_in_format_1),
    )


def _load(run: Run, base: Base, lora: Lora | None) -> Network | LowerHalf:
    """The model from checked files, unless it is loaded already. Without a `lora`, only its lower half."""
    key = _key(run, base, lora)
    name = key[0]
    if key not in _loaded or _loaded[key].files.changed():
        if _loaded:
            _loaded.clear()
            gc.collect()
            torch.cuda.empty_cache()
        _loaded[key] = load_checked(run, base, lora, lambda: stored_shapes(run))
        _loaded[key].about[name] = _loaded[key].files.weights
    subject, files, *_ = _loaded[key]
    # A hub model's pin is only its commit. What its weights were is known from the work made with them.
    if any(head.meta.get(name, files.weights) != files.weights for head in run.heads.samples()):
        raise files.not_ours(f"*{models.WEIGHTS}")
    return subject


def load_checked(run: Run, base: Base, lora: Lora | None, shapes: Callable[[], list[BatchShape]]) -> Loaded:
    """What the config shows to be wrong is refused before the download, and wrong kernels before the work."""
    at_hand, folder = devices.gpu_count(), models.fetch(base.model, base.pin, weights=False)
    whole, spread = model.skeleton(folder, base.dtype), []
    lora = lora and adapter_of(run, whole, lora)
    wanted = whole if lora else model.lower_half(whole)
    if at_hand:
        footprint, asked = Footprint(folder, base.dtype, lora, shapes()), base.model.gpus
        key = "model" if base.model is run.job.model else "evaluate.model"
        gpus = choose_gpus(footprint, devices.gpu_memory(), asked=asked, at_hand=at_hand, key=key)
        spread = footprint.spread(asked or (at_hand if gpus > 1 else 1))  # the others would stand idle
    else:
        require_host_memory(wanted)

    files = models.LocalCopy(base.model, base.pin, run.inputs.digest, weights=True)
    bare = model.load(files.folder, base.dtype, halved=lora is None, spread=spread)
    files.require_unchanged()
    about = {"untrained": model.is_untrained(bare), "vocabulary": bare.config.get_text_config().vocab_size}
    if base.model.precision == "fp8":
        fp8.quantise_blocks(bare)
    subject = Network(bare, lora) if lora else LowerHalf(bare)
    differences = preflight(subject, load_tokenizer(files.folder))
    said: dict[str, Any] = {"device": str(bare.device), "dtype": base.dtype, **kernels(bare)}
    if base.model.precision:
        said["precision"] = base.model.precision
    if len(spread) > 1:
        said["blocks_by_gpu"] = spread
    if lora and (left_out := coverage(whole, lora)[1]):
        said["no_adapter_on"] = ", ".join(left_out)
    log.info("model loaded", **said, check=f"{max(differences):.1e}")
    return Loaded(subject, files, about, differences)


def adapter_of(run: Run, shapes: PreTrainedModel, lora: Lora) -> Lora:
    """`lora` as this store means it, once sure that the model has its layers."""
    lora = with_usual_targets(shapes, lora) if run.began_in_format_1 else lora
    target_layers(shapes, lora)
    return lora


def model_chain(run: Run, name: str, *inputs: Manifest, settings: Mapping[str, Any]) -> Chain:
    """A chain for work that is made with the loaded model. It commits only while that is unchanged."""

    def witness() -> dict[str, Any]:
        ((_, files, about, _),) = _loaded.values()
        files.require_unchanged()
        return about | {"libraries": {"torch": torch.__version__, "transformers": transformers.__version__}}

    return Chain(run.store, name, inputs=inputs, settings=settings, witness=witness)


def skeleton_of(run: Run) -> PreTrainedModel:
    return model.skeleton(models.fetch(run.job.model, run.pin, weights=False))


def load_checkpoint(store: Store, commit: Manifest) -> Checkpoint:
    adapter, adam = (read_file(store, commit, name) for name in (ADAPTER, ADAM))
    return Checkpoint.decode(
        adapter, adam, commit.meta.get("step", commit.done), commit.meta.get("betas", BETAS)
    )


def checkpoint_files(checkpoint: Checkpoint) -> dict[str, bytes]:
    return dict(zip((ADAPTER, ADAM), checkpoint.encode(), strict=True))
