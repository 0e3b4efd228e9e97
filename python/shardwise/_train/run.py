"""What each rank does, from a checked recipe to the exported model."""

import contextlib
from collections.abc import Iterator, Sequence
from signal import SIGTERM

import torch
import torch.distributed as dist

from shardwise import accelerator
from shardwise._data.corpus import Corpus
from shardwise._distributed.agreement import on_every_rank
from shardwise._distributed.backend import has_own_backend
from shardwise._models.adapters import lora
from shardwise._models.loading import initial_state
from shardwise._models.loading.source import silence_transformers
from shardwise._parallelize import compilation
from shardwise._parallelize.fsdp import Sharding, writes_weights
from shardwise._parallelize.layout import Layout, apply_layout
from shardwise._train import loss_curves, out_of_memory, output, probe, results
from shardwise._train.checkpoints import Checkpoints
from shardwise._train.console import print_once
from shardwise._train.events import Announcer, Event
from shardwise._train.inputs import Inputs
from shardwise._train.loop import Loop
from shardwise._train.monitor import Monitor
from shardwise._train.position import Position
from shardwise._train.preparation import Prepared, prepare
from shardwise._train.progress import Progress
from shardwise._train.recipe import Recipe
from shardwise._train.recovery.attempt import Attempt
from shardwise._train.recovery.in_place import InPlaceKeeper
from shardwise._train.recovery.keeper import Keeper
from shardwise._train.recovery.loss_watch import on_loss
from shardwise._train.recovery.replica import Replica
from shardwise._train.recovery.snapshots import SnapshotKeeper
from shardwise._train.report import Report
from shardwise._train.signals import StoppedError, StopRequest, deferred_signals
from shardwise._train.trainer import Trainer
from shardwise._train.utilization import Utilization
from shardwise._utils.input_errors import first_line
from shardwise._utils.sizes import format_size
from shardwise.errors import Error, InputError, RankFailedError


def train(
    recipe: Recipe,
    device: torch.device,
    attempt: Attempt | None = None,
    prepared: Prepared | None = None,
) -> None:
    """A launcher that has `prepared` the run also holds its output."""
    attempt, rank = attempt or Attempt(), dist.get_rank()
    if rank > 0:
        silence_transformers()
    with contextlib.ExitStack() as cleanup:
        # State that is only in memory must be saved before a signal may end the run.
        stop = cleanup.enter_context(deferred_signals()) if attempt.inherits_state else None
        with on_every_rank(InputError):
            if rank == 0 and prepared is None:
                cleanup.enter_context(output.claimed(recipe.output))
        monitor = Monitor(recipe.output, attempt)
        cleanup.enter_context(monitor.watching())
        prepared = prepared or prepare(recipe, dist.get_world_size(), device)
        cleanup.enter_context(_explaining_lack_of_memory(prepared.plan[out_of_memory.KEY]))
        run = _Run(prepared, device, attempt, monitor)
        cleanup.callback(run.checkpoints.close)
        position = run.take_over()
        if attempt.only_saves and (position is None or run.save_alone(position)):
            return
        position = position or run.load()
        stop = stop or cleanup.enter_context(deferred_signals())
        if attempt.only_saves:
            stop.signal = SIGTERM  # It saves once it has finished the step that is half done.
        with run.watching_for_losses():
            run.take_steps(position, stop)
        run.finish(position)


class _Run:
    """Making one lays the model out. Its methods are in the order in which `train` calls them."""

    def __init__(
        self, prepared: Prepared, device: torch.device, attempt: Attempt, monitor: Monitor
    ) -> None:
        self._inputs = inputs = prepared.inputs
        self._recipe, self._plan = inputs.recipe, prepared.plan
        self._attempt, self._monitor = attempt, monitor
        self._announcer = Announcer(attempt.listener if dist.get_rank() == 0 else None)
        self._is_compiled = _should_compile(inputs, device)
        self._replicas = prepared.replicas
        self._keeper = _keeper_for(attempt, prepared, device)
        layout = _lay_out(inputs, device)
        self._keeper.materialise(inputs.model, device)
        self._trainer = Trainer(
            inputs.model, self._recipe, layout, inputs.pictures, not attempt.inherits_state
        )
        optimizer = self._trainer.optimizer
        self.checkpoints = Checkpoints(
            prepared, optimizer, device, self._announcer, self._keeper.check_saved
        )

    def take_over(self) -> Position | None:
        """Returns None unless earlier ranks have left the state in memory."""
        if (position := self._keeper.take_over(self._trainer)) is not None:
            self.checkpoints.go_on_from(position)
        return position

    def save_alone(self, position: Position) -> bool:
        """Returns False if the state is not fit for a checkpoint."""
        if is_whole := self._keeper.is_between_updates(position):
            self.checkpoints.save(position)
            self.checkpoints.wait()
        return is_whole

    def load(self) -> Position:
        """Takes the newest checkpoint, or else the model's own weights."""
        inputs, trainer = self._inputs, self._trainer
        position = self.checkpoints.resume() or _start(self._recipe, inputs)
        with on_every_rank(InputError):
            if dist.get_rank() == 0:
                output.write_plan(self._recipe.output, self._plan)
        self.checkpoints.prune()
        _probe(trainer, inputs)
        if position.progress.step == 0 and inputs.eval_corpus is not None:
            _evaluate_baseline(trainer, inputs.eval_corpus, position.progress, self._announcer)
        self._keeper.begin(position)
        return position

    def watching_for_losses(self) -> contextlib.AbstractContextManager[None]:
        """If a rank is lost within this block, and its state with it, a replica saves that."""
        if (while_rescuing := self._attempt.while_rescuing) is None or not has_own_backend():
            return contextlib.nullcontext()
        if self._replicas:
            self._keeper.replica = Replica(self._replicas, self._trainer, self.checkpoints)

        def act(lost: Sequence[int], cause: str) -> None:
            self._monitor.note_loss(lost, cause)
            if self._keeper.replica is not None:
                self._keeper.replica.rescue(while_rescuing)

        return on_loss(act)

    def take_steps(self, position: Position, stop: StopRequest) -> None:
        inputs, trainer, progress = self._inputs, self._trainer, position.progress
        if self._is_compiled:  # No sooner, or the probe would use up the graphs that a block gets.
            compilation.compile_blocks(inputs.model)
        steps = inputs.sampler.last_step(progress.step, progress.rows)
        utilization = Utilization(inputs.work, inputs.dtype, trainer.device)
        with contextlib.ExitStack() as cleanup:
            report = None
            with on_every_rank(InputError):
                if dist.get_rank() == 0:
                    report = Report(self._recipe.output, position.reported_steps, steps)
                    cleanup.callback(report.close)
            Loop(
                inputs=inputs,
                steps=steps,
                trainer=trainer,
                keeper=self._keeper,
                utilization=utilization,
                checkpoints=self.checkpoints,
                report=report,
                monitor=self._monitor,
                stop=stop,
                announcer=self._announcer,
                prefetcher=cleanup.enter_context(trainer.prefetcher_for(inputs.corpus)),
            ).run(position)

    def finish(self, position: Position) -> None:
        progress = position.progress
        accelerator.empty_cache()  # What follows then adds nothing to the peak.
        with on_every_rank(InputError):  # A launcher ends all ranks soon after the first leaves.
            if dist.get_rank() == 0:
                loss_curves.draw(self._recipe.output, progress)
        self._monitor.sum_up()
        if position.signal:
            raise StoppedError(position.signal, progress.step)
        self._monitor.enter("exporting")
        results.export_model(self._inputs, progress, self.checkpoints.best())


def _keeper_for(attempt: Attempt, prepared: Prepared, device: torch.device) -> Keeper:
    inputs = prepared.inputs
    if attempt.memory is None:
        return Keeper()
    if device.type != "cpu":
        return SnapshotKeeper(attempt.memory, inputs.recipe.output, prepared.identity)
    # A write to a pooled weight is an error.
    is_writing = writes_weights(inputs.model, inputs.description)
    is_known = is_writing or inputs.recipe.parallel.pooled
    return InPlaceKeeper(attempt.memory, is_writing if is_known else None)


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


def _start(recipe: Recipe, inputs: Inputs) -> Position:
    with on_every_rank(InputError):
        initial_state.load(inputs.model, inputs.source, recipe.train.seed)
    if inputs.source.adapter is None:
        lora.initialise_adapters(inputs.model, recipe.train.seed)
    torch.manual_seed(recipe.train.seed + dist.get_rank())  # The ranks' dropout masks must differ.
    return Position()


def _evaluate_baseline(
    trainer: Trainer, corpus: Corpus, progress: Progress, announcer: Announcer
) -> None:
    with probe.seeded(trainer.device):  # So that training is the same with and without it.
        progress.baseline = trainer.evaluate(corpus)
    print_once(f"before  training, the evaluation loss is {progress.baseline:.4f} (the baseline)")
    announcer.announce(Event("evaluation", 0, {"eval_loss": progress.baseline}))
