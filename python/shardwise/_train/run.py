"""What each rank does, from a checked recipe to the exported model."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
import yaml

from shardwise import accelerator
from shardwise._data.corpus import Corpus
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.cores import count_cores
from shardwise._distributed.devices import fastest_dtype
from shardwise._models.adapters import lora
from shardwise._models.export import passthrough
from shardwise._models.loading import initial_state
from shardwise._models.loading.base import narrow
from shardwise._models.loading.source import silence_transformers
from shardwise._parallelize import compilation
from shardwise._parallelize.fsdp import Sharding
from shardwise._parallelize.layout import Layout, apply_layout
from shardwise._train import (
    choosing,
    loss_curves,
    out_of_memory,
    output,
    overview,
    probe,
    results,
    run_record,
)
from shardwise._train.checkpoints import Checkpoints
from shardwise._train.console import print_once
from shardwise._train.events import Announcer, Event, Listener
from shardwise._train.inputs import Inputs
from shardwise._train.loop import Loop
from shardwise._train.progress import Progress
from shardwise._train.recipe import Recipe
from shardwise._train.report import Report
from shardwise._train.signals import StoppedError, deferred_signals
from shardwise._train.trainer import Trainer
from shardwise._train.utilization import Utilization
from shardwise._utils.input_errors import first_line
from shardwise._utils.sizes import format_size
from shardwise.errors import Error, InputError, RankFailedError


def dry_run(recipe: Recipe, ranks: int, device_type: str) -> None:
    inputs, start = open_inputs(recipe, device_type)
    kept, device = start.chosen_for(ranks), torch.device(device_type)
    choice = choosing.choose(inputs, kept, ranks, device, is_forked=True, is_dry_run=True)
    inputs = inputs.laid_out(choice.values, ranks)
    print_once(yaml.safe_dump(inputs.recipe.model_dump(mode="json"), sort_keys=False))
    print_once("\n".join([overview.summary(inputs, ranks, device_type), *choice.lines]))
    print_once(overview.samples(inputs))


def rank_count_for(recipe: Recipe) -> int:
    """The CPU ranks that `parallel: auto` takes. A run that resumes keeps its own."""
    inputs, start = open_inputs(recipe, "cpu")
    if (
        start.ranks is not None
        and "parallel.shard" in start.chosen
        and start.ranks <= count_cores()
    ):
        return start.ranks
    return choosing.best_rank_count(inputs, torch.device("cpu"))


def train(
    recipe: Recipe, device: torch.device, listener: Listener | None = None, is_forked: bool = False
) -> None:
    """Only the first rank tells its `listener` anything."""
    rank = dist.get_rank()
    announcer = Announcer(listener if rank == 0 else None)
    if rank > 0:
        silence_transformers()
    with contextlib.ExitStack() as cleanup:
        with on_every_rank(InputError):
            if rank == 0:
                cleanup.enter_context(output.locked(recipe.output))
                output.check_is_resumable(recipe.output)
        inputs, start, plan = _planned(recipe, device, is_forked)
        recipe = inputs.recipe
        cleanup.enter_context(_explaining_lack_of_memory(plan[out_of_memory.KEY]))

        is_compiled = _should_compile(inputs, device)
        if inputs.base is not None:
            with on_every_rank(InputError):
                narrow(inputs.model, inputs.source, inputs.base["weights"], recipe.model.quantize)
        layout = _lay_out(inputs, device)
        inputs.model.to_empty(device=device)
        trainer = Trainer(inputs.model, recipe, layout, inputs.pictures)
        checkpoints = Checkpoints(inputs, start, trainer.optimizer, device, announcer)
        cleanup.callback(checkpoints.close)
        progress = checkpoints.resume() or _start(recipe, inputs)
        _keep_passthrough(recipe, inputs, progress.step)
        with on_every_rank(InputError):
            if rank == 0:
                output.write_plan(recipe.output, plan)
        checkpoints.prune()
        _probe(trainer, inputs)
        if progress.step == 0 and inputs.eval_corpus is not None:
            _evaluate_baseline(trainer, inputs.eval_corpus, progress, announcer)
        if is_compiled:  # No sooner, or those runs would use up the few graphs that a block gets.
            compilation.compile_blocks(inputs.model)

        steps = inputs.sampler.last_step(progress.step, progress.rows)
        utilization = Utilization(inputs.work, inputs.dtype, device)
        stop = cleanup.enter_context(deferred_signals())
        report = None
        with on_every_rank(InputError):
            if rank == 0:
                report = Report(recipe.output, progress.step, steps)
        prefetcher = cleanup.enter_context(trainer.prefetcher_for(inputs.corpus))
        loop = Loop(
            inputs, steps, trainer, utilization, checkpoints, report, stop, announcer, prefetcher
        )
        with contextlib.closing(report) if report else contextlib.nullcontext():
            ending_signal = loop.run(progress)
        accelerator.empty_cache()  # What follows then adds nothing to the peak.
        with on_every_rank(InputError):  # A launcher ends all ranks soon after the first leaves.
            if rank == 0:
                loss_curves.draw(recipe.output, progress)
        if ending_signal:
            raise StoppedError(ending_signal, progress.step)
        results.export_model(inputs, progress, checkpoints.best())


def open_inputs(recipe: Recipe, device_type: str) -> tuple[Inputs, run_record.RunStart]:
    recipe, start = run_record.with_run_defaults(recipe)
    with on_every_rank(InputError):
        inputs = Inputs.open(recipe, start.date, start.revisions, fastest_dtype(device_type))
    return inputs, start


def _planned(
    recipe: Recipe, device: torch.device, is_forked: bool
) -> tuple[Inputs, run_record.RunStart, dict[str, Any]]:
    """A run that cannot fit is refused here, before its weights are even downloaded."""
    ranks = dist.get_world_size()
    inputs, start = open_inputs(recipe, device.type)
    choice = choosing.choose(inputs, start.chosen_for(ranks), ranks, device, is_forked)
    with on_every_rank(InputError):
        inputs = inputs.laid_out(choice.values, ranks).with_weights()
    print_once("\n".join([overview.summary(inputs, ranks, device.type), *choice.lines]))
    return inputs, start._replace(chosen=choice.values, ranks=ranks), choice.record


@contextlib.contextmanager
def _explaining_lack_of_memory(explanation: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, RankFailedError) or not out_of_memory.is_failed_allocation(error):
            raise
        raise Error(
            f"rank {dist.get_rank()} has run out of memory, with up to "
            f"{format_size(accelerator.max_memory_allocated())} in use ({first_line(error)}). "
            f"{explanation}"
        ) from error


def _should_compile(inputs: Inputs, device: torch.device) -> bool:
    setting, parallel = inputs.recipe.model.compile, inputs.recipe.parallel
    is_auto = setting == "auto"
    if not (compilation.pays(inputs.model, parallel, device) if is_auto else setting):
        return False
    problem = compilation.problem_with_compiler(device)
    if problem and not is_auto:
        raise InputError(f"model.compile is true, but {problem}; set it to false")
    print_once(f"note    {problem or 'the blocks are compiled, which makes the first steps slow'}")
    return problem is None


def _lay_out(inputs: Inputs, device: torch.device) -> Layout:
    recipe, found = inputs.recipe, inputs.description
    assert recipe.memory.recompute != "auto"
    # A rank whose microbatch has no picture skips the vision encoder.
    optional_blocks = {*found.blocks} - {*found.text_blocks} if inputs.pictures else ()
    return apply_layout(
        inputs.model,
        recipe.parallel,
        inputs.dtype,
        device.type,
        recipe.memory.recompute,
        sharding=Sharding(optional_blocks=optional_blocks),
        boundaries=[stage.start for stage in inputs.stages[1:]],
    )


def _probe(trainer: Trainer, inputs: Inputs) -> None:
    corpora = filter(None, [inputs.corpus, inputs.eval_corpus])
    with_pictures = next((one for one in corpora if one.summary.picture_rows), None)
    trainer.probe(inputs.corpus.take(range(min(len(inputs.corpus), probe.ROWS))), with_pictures)
    if note := probe.NOTES.get(trainer.batching):
        print_once(f"note    {note}")


def _start(recipe: Recipe, inputs: Inputs) -> Progress:
    with on_every_rank(InputError):
        initial_state.load(inputs.model, inputs.source, recipe.train.seed)
    if inputs.source.adapter is None:
        lora.initialise_adapters(inputs.model, recipe.train.seed)
    torch.manual_seed(recipe.train.seed + dist.get_rank())  # The ranks' dropout masks must differ.
    return Progress()


def _keep_passthrough(recipe: Recipe, inputs: Inputs, step: int) -> None:
    resumed = output.checkpoint_of(recipe.output, step) if step > 0 else None
    origins = itertools.chain(*inputs.origins)
    data = [path for origin in origins for path in (origin.path, *origin.files)]
    with on_every_rank(InputError):
        if dist.get_rank() == 0:
            for note in passthrough.attach(
                inputs.model, inputs.source, recipe.output, data, resumed
            ):
                print_once(f"note    {note}")


def _evaluate_baseline(
    trainer: Trainer, corpus: Corpus, progress: Progress, announcer: Announcer
) -> None:
    with probe.seeded(trainer.device):  # So that training is the same with and without it.
        progress.baseline = trainer.evaluate(corpus)
    print_once(f"before  training, the evaluation loss is {progress.baseline:.4f} (the baseline)")
    announcer.announce(Event("evaluation", 0, {"eval_loss": progress.baseline}))
