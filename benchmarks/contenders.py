"""The things that are timed. `python -m benchmarks.contenders NAME DIRECTORY` times one in a new process.

A contender sets itself up and returns a function of a row count. That is called once to warm up, which
includes any compilation, and then timed on all the rows. Loading the model is never timed.
"""

import gc
import json
import resource
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.profiling import compute_time_shares, profile_kernels
from benchmarks.shapes import SHAPES
from benchmarks.workload import BATCH_SIZE, DIM, LR, PROJECTIONS, STEP, Workload, made_up_state

DEFAULT_LAYERS = 0.5  # of `lora.layers`
PEER_BATCH_TOKENS = (2048, 4096, 8192, 16384, 32768)
TRIAL_COUNT = 12
LARGE_TOKEN_COUNT = 10**20  # so that a pass on a GPU is compiled


def lessjob_network(work, layers=1, *, is_compiled=True, precision=None, dropout=0):
    from lessjob.job.ranking import Lora
    from lessjob.method import fp8, model
    from lessjob.method.batching import Row
    from lessjob.method.checkpoint import Checkpoint
    from lessjob.method.network import Network

    base = model.frozen(work.build()) if work.model in SHAPES else model.load(Path(work.model), work.dtype)
    if precision == "fp8":
        fp8.quantise_blocks(base)
    lora = Lora(r=work.r, alpha=2 * work.r, dropout=dropout, layers=layers, targetModules=PROJECTIONS)
    network = Network(base, lora)
    network.configure_compilation(LARGE_TOKEN_COUNT * is_compiled)
    adapter, adam = {}, {}
    for name, parameter in network.adapter.parameters.items():
        adapter[name], adam[f"{name}.exp_avg"], adam[f"{name}.exp_avg_sq"] = made_up_state(name, parameter)
    pairs = enumerate(zip(work.tokens, work.masks, strict=True))
    rows = [Row(str(n), np.array(tokens, np.int32), np.array(mask)) for n, (tokens, mask) in pairs]
    return network, Checkpoint(adapter, adam, STEP), rows


def peft_model(work, recompute, layers=1):
    """The baselines with recomputation keep PEFT's float32 adapter. The tuned ones use the model's dtype."""
    from peft import LoraConfig, get_peft_model

    base = work.build()
    block_count = base.config.get_text_config().num_hidden_layers
    config = LoraConfig(
        r=work.r,
        lora_alpha=2 * work.r,
        target_modules=PROJECTIONS,
        layers_to_transform=list(range(int((1 - layers) * block_count), block_count)),
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(base, config, autocast_adapter_dtype=recompute)
    parameters = {n.replace(".default", ""): p for n, p in model.named_parameters() if p.requires_grad}
    for name, parameter in parameters.items():
        parameter.data.copy_(made_up_state(name, parameter)[0])
    if recompute:
        model.gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})
        model.train()
    return model, parameters


def row_losses(work, model, count):
    for tokens, labels in zip(work.tokens[:count], work.labels(), strict=False):
        as_batch = partial(torch.tensor, device=work.device)
        yield model(input_ids=as_batch([tokens]), labels=as_batch([labels]), use_cache=False).loss


def lessjob(work, _folder, layers=1, create_state_reader=None, **options):
    """The gradient stage, from its checkpoint in memory to both features committed to a folder."""
    from lessjob.job.ranking import Features
    from lessjob.method.batching import shard
    from lessjob.method.features import features
    from lessjob.run import chunks
    from lessjob.store import FolderStore
    from lessjob.store.chain import Chain

    network, checkpoint, rows = lessjob_network(work, layers, **options)
    state_reader = create_state_reader and create_state_reader(network)

    def run(count):
        order = shard(list(map(len, rows[:count])), 0, 1)
        batches = features(
            network,
            checkpoint,
            Features(dim=DIM),
            [rows[n] for n in order],
            pool=True,
            state_reader=state_reader,
        )
        with tempfile.TemporaryDirectory() as store:
            chunks.write(Chain(FolderStore(store), "bench"), order, batches, 60, bits=Features().bits)

    return run


def default_job(work, folder):
    """The pass of a default job, for both features. The fit that `activations` makes once is left out."""
    from lessjob.method import activations

    def create_state_reader(network):
        half = activations.LowerHalf(network.model, whole=True)
        identity = torch.eye(half.width, device=work.device)
        whitening = activations.Whitening(torch.zeros_like(identity[0]), identity)

        def read_batch(batch, hidden):
            activations.extremes(batch, activations.select_states(batch, hidden), whitening, [identity[:3]])

        return SimpleNamespace(half=half, read_batch=read_batch)

    return lessjob(work, folder, DEFAULT_LAYERS, create_state_reader)


def reference(work, _folder, recompute=True, is_compiled=False):
    """One row at a time, logits for every token, one long gradient, Adam, and a scatter through a table."""
    model, parameters = peft_model(work, recompute)
    moments = [made_up_state(name, parameter)[1:] for name, parameter in parameters.items()]
    m, v = (torch.cat([pair[n].flatten() for pair in moments]) for n in (0, 1))
    del moments
    buckets, signs = torch.randint(DIM, m.shape, device=m.device), torch.randint_like(m, 2) * 2 - 1

    def sketch_update(g):
        update = (0.9 * m + 0.1 * g) / (0.999 * v + 0.001 * g * g + 1e-8).sqrt()
        return m.new_zeros(DIM).index_add_(0, buckets, update * signs)

    if is_compiled:
        sketch_update = torch.compile(sketch_update)
        torch._dynamo.config.recompile_limit = 64  # transformers' decorators share one code object
        for block in model.get_decoder().layers:
            block.compile(dynamic=True)

    def run(count):
        for loss in row_losses(work, model, count):
            parts = torch.autograd.grad(loss, list(parameters.values()))
            sketch_update(torch.cat([part.flatten() for part in parts]).float()).cpu()

    return run


def bergson(work, _folder, layers=1):
    """Its index of per-module projections, at about the same width, with no Adam.

    On a GPU, its batch size is doubled for as long as that is faster.
    """
    from bergson import GradientProcessor, IndexConfig, collect_gradients
    from bergson.data import allocate_batches
    from bergson.utils.worker_utils import extract_peft_target_modules
    from datasets import Dataset

    model, parameters = peft_model(work, recompute=False, layers=layers)
    model.requires_grad_(False).get_input_embeddings().requires_grad_(True)  # as bergson's own loader does
    modules, side = extract_peft_target_modules(model), round((DIM / len(parameters)) ** 0.5)

    def run(count, batch_tokens):
        lengths = list(map(len, work.tokens[:count]))
        data = Dataset.from_dict(
            {"input_ids": work.tokens[:count], "labels": work.labels()[:count], "length": lengths}
        )
        with tempfile.TemporaryDirectory() as folder:
            config = IndexConfig(run_path=f"{folder}/index", projection_dim=side, loss_reduction="mean")
            config.partial_run_path.mkdir()
            batches = allocate_batches(lengths, max(batch_tokens, *lengths))
            processor = GradientProcessor(projection_dim=side)
            collect_gradients(model, data, processor, config, batches=batches, target_modules=modules)

    seconds = {}
    for batch_tokens in PEER_BATCH_TOKENS if work.device.type == "cuda" else ():
        try:
            run(len(work.tokens) // 4, batch_tokens)
            seconds[batch_tokens] = time_call(partial(run, len(work.tokens), batch_tokens))
        except torch.OutOfMemoryError:
            break
        if seconds[batch_tokens] > min(seconds.values()):
            break
    release_memory()
    return partial(run, batch_tokens=min(seconds, key=seconds.get, default=PEER_BATCH_TOKENS[0]))


def lessjob_warmup(work, folder):
    from lessjob.job.ranking import Warmup
    from lessjob.method.checkpoint import Checkpoint
    from lessjob.method.schedule import Schedule
    from lessjob.method.team import Team
    from lessjob.method.training import Backward, Trainer, advance_trainers

    network, checkpoint, rows = lessjob_network(work)
    start = Checkpoint(checkpoint.adapter, {name: 0 * value for name, value in checkpoint.adam.items()}, 0)

    class InOrder(Schedule):
        def batch(self, step, seed):
            return range(self.rows)[step * BATCH_SIZE :][:BATCH_SIZE]

        def lr(self, step):
            return LR

    def run(count):
        schedule = InOrder(count, Warmup(epochs=1))
        with Backward(network, [0], Team()) as backward:
            trainer = Trainer(backward, rows, schedule, start)
            for _ in range(schedule.steps):
                advance_trainers([trainer])
        save_update(network.adapter.parameters, start.adapter, folder / "lessjob_warmup.npy")

    return run


def train_trials(work, _folder, stack_size):
    """The training of `evaluate`'s trials: one epoch each, `stack_size` at a time."""
    from lessjob.job.ranking import Lora, Warmup
    from lessjob.method.schedule import Schedule
    from lessjob.method.team import Team
    from lessjob.method.training import Backward, Trainer, advance_trainers

    network, _, rows = lessjob_network(work, is_compiled=False, dropout=Lora().dropout)

    def run(count):
        schedule = Schedule(count, Warmup(epochs=1))
        for first_seed in range(0, TRIAL_COUNT, stack_size):
            with Backward(network, range(first_seed, first_seed + stack_size), Team()) as backward:
                trainers = [Trainer(backward, rows, schedule, None, index) for index in range(stack_size)]
                for _ in range(schedule.steps):
                    advance_trainers(trainers)

    return run


def loop_warmup(work, folder):
    """Batch 1 × accumulation 16, with recomputation."""
    model, parameters = peft_model(work, recompute=True)
    start = {name: parameter.detach().clone() for name, parameter in parameters.items()}

    def run(count):
        for name, parameter in parameters.items():
            parameter.data.copy_(start[name])
        optimiser = torch.optim.AdamW(parameters.values(), lr=LR, weight_decay=0.01)
        for done, loss in enumerate(row_losses(work, model, count)):
            (loss / min(BATCH_SIZE, count - done // BATCH_SIZE * BATCH_SIZE)).backward()
            if (done + 1) % BATCH_SIZE == 0 or done + 1 == count:
                torch.nn.utils.clip_grad_norm_(parameters.values(), 1.0)
                optimiser.step()
                optimiser.zero_grad()
        save_update(parameters, start, folder / "loop_warmup.npy")

    return run


def save_update(parameters, start, path):
    np.save(
        path,
        torch.cat(
            [(parameters[n].detach() - start[n]).float().cpu().flatten() for n in sorted(start)]
        ).numpy(),
    )


CONTENDERS = {
    "lessjob": lessjob,
    "lessjob_eager": partial(lessjob, is_compiled=False),
    "lessjob_fp8": partial(lessjob, precision="fp8"),
    "default_job": default_job,
    "reference": reference,
    "reference_no_recomputation": partial(reference, recompute=False),
    "reference_compiled": partial(reference, recompute=False, is_compiled=True),
    "bergson": bergson,
    "bergson_upper_half": partial(bergson, layers=DEFAULT_LAYERS),
    "lessjob_warmup": lessjob_warmup,
    "loop_warmup": loop_warmup,
    "trials_together": partial(train_trials, stack_size=TRIAL_COUNT),
    "trials_in_turn": partial(train_trials, stack_size=1),
}
PROFILED_CONTENDERS = ("lessjob", "lessjob_eager", "lessjob_fp8")


def time_call(function):
    began = time.perf_counter()
    function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - began


def release_memory():
    gc.collect()
    torch.cuda.empty_cache()


def measure_contender(name, work, directory):
    """Return its seconds, those of its warm-up, its peak bytes and, for some, the shares of its time."""
    on_gpu, row_count = work.device.type == "cuda", len(work.tokens)
    torch.backends.cuda.enable_cudnn_sdp(False)  # as in the stages: it plans anew for each shape
    run = CONTENDERS[name](work, directory)
    result = {"warm_up_seconds": time_call(partial(run, max(1, row_count // 4) if on_gpu else 1))}
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    result["seconds"] = time_call(partial(run, row_count))
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    result["peak"] = torch.cuda.max_memory_allocated() if on_gpu else resident
    if on_gpu and name in PROFILED_CONTENDERS:
        result["shares"] = compute_time_shares(*profile_kernels(partial(run, max(1, row_count // 4))))
    return result


def main(name, directory):
    work = Workload(**json.loads((directory / "workload.json").read_text()))
    (directory / f"{name}.json").write_text(json.dumps(measure_contender(name, work, directory)))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
