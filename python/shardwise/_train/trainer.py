"""One step of training, and one pass of evaluation."""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import nn

from shardwise import _C
from shardwise._data.batches import Microbatch, count_labels
from shardwise._data.corpus import Corpus
from shardwise._data.prefetching import Prefetcher
from shardwise._distributed.devices import download
from shardwise._distributed.groups import native_group
from shardwise._dtensor.tensor import full_tensor
from shardwise._models.structure import describe
from shardwise._nn.changes import Change, Patch, record
from shardwise._optim.clip import clip_grad_norm_
from shardwise._parallelize.fusion.head_loss import HeadLoss, loss_from
from shardwise._parallelize.layout import Layout
from shardwise._parallelize.model_stage import ModelStage
from shardwise._parallelize.precision import computing_in_float32
from shardwise._pipeline.pipeline import Pipeline
from shardwise._train.activation_budget import ActivationBudget
from shardwise._train.expert_load import LoadMeter, balancing_coefficient
from shardwise._train.optimizer import create_optimizer
from shardwise._train.probe import (
    NOTES,
    Probe,
    documents_with_pictures,
    refusing_failure,
    refusing_sharding_errors,
    seeded,
)
from shardwise._train.recipe import Recipe
from shardwise._train.vision import (
    Pictures,
    VisionArguments,
    check_pictures,
    run_backward_without_pictures,
)
from shardwise._utils.progress_bar import ProgressBar


class StepResult(NamedTuple):
    loss: float  # This leaves out the balancing loss.
    grad_norm: float  # This is the norm before clipping.
    balancing_loss: float | None
    expert_imbalance: list[float] | None


class Trainer:
    """Losses are means over all labelled tokens of a batch, however it is split. All collective."""

    def __init__(
        self,
        model: nn.Module,
        recipe: Recipe,
        layout: Layout,
        pictures: Pictures | None = None,
        verbose: bool = True,
    ) -> None:
        self.model = model
        self._description = describe(model)
        self._settings = recipe.train
        self._data_mesh = layout.data_mesh
        # This rank's place among those whose data differ.
        self._data_rank = self._data_mesh.mesh.flatten().tolist().index(dist.get_rank())
        self.device = self._data_mesh._native.device
        self.optimizer = create_optimizer(model, recipe, verbose)
        self._budget = ActivationBudget(recipe.memory.activation_budget)
        self._coefficient = balancing_coefficient(self._description, recipe.train.balancing_loss)
        # Numbers have replaced "auto" by now.
        self._seq_len, self._micro_batch = int(recipe.data.seq_len), int(recipe.train.micro_batch)
        self.batching = _C.Batching.UNPADDED  # This is safe until the probe allows more.
        self.own_tokens = 0  # This rank has had so many in the last step, with their padding.
        self._has_stepped = False
        self.head_loss = HeadLoss(model, self._description)
        self._pictures = pictures
        self._vision = VisionArguments(model, self._description, pictures)
        self._prefetched: collections.deque[list[Microbatch]] = collections.deque()
        if pictures is not None:
            run_backward_without_pictures(model, self._description)

        self._pipeline = None
        # Sums run over these groups, whose ranks have other tokens or other layers.
        self._groups = self._data_mesh.get_all_groups()
        if layout.stages:
            rows, size = recipe.train.global_batch, self._micro_batch
            count = _C.count_microbatches(rows, size, self._data_mesh.size())
            self._pipeline = Pipeline(layout.stages, recipe.parallel.schedule, count)
            self._groups.append(self._pipeline.mesh.get_group())
        self._loads = LoadMeter(model, self._description, self.device)

    def probe(self, rows: torch.Tensor, with_pictures: Corpus | None = None) -> None:
        """Tries the model on tokens from `rows`, once it has its weights and before any step."""
        with self.prefetcher_for(with_pictures) as prefetcher:
            probe = Probe(
                self._description,
                functools.partial(self._outputs_at, prefetcher),
                rows,
                self._seq_len,
                self._data_rank,
                self._data_mesh.size(),
            )
            self._try(probe.short_row, None)
            documents = [] if with_pictures is None else documents_with_pictures(with_pictures)
            if documents:
                self._try(documents[0][None], prefetcher)
            with self._mode(is_training=False), computing_in_float32(self.model), Patch() as patch:
                patch.set(self._vision, "dtype", torch.float32)
                self.batching = probe.fastest_batching()
                if documents:
                    self.batching = probe.with_pictures(self.batching, documents)
        reason = NOTES.get(self.batching, "")
        record(self.model, Change("packed rows", reason, is_applied=not reason))

    @contextlib.contextmanager
    def prefetcher_for(self, corpus: Corpus | None) -> Iterator[Prefetcher | None]:
        """A corpus without pictures needs none."""
        if corpus is None or corpus.pictures is None or self._pictures is None:
            yield None
            return
        with contextlib.closing(
            Prefetcher(corpus.pictures, self._pictures.processor)
        ) as prefetcher:
            yield prefetcher

    def prefetch(self, batch: torch.Tensor, prefetcher: Prefetcher) -> None:
        """Starts on the pictures of a batch. The steps must then take the batches in this order."""
        self._prefetched.append(self._microbatches_of(batch, prefetcher))

    def step(
        self, batch: torch.Tensor, lr: float, update: Callable[[StepResult], None]
    ) -> StepResult:
        """Calls `update` once the gradients are complete and clipped, to apply or skip them."""
        labels = max(count_labels(batch), 1)
        losses = torch.zeros(2, device=self.device)
        total, total_balancing = losses
        share = self._prefetched.popleft() if self._prefetched else self._microbatches_of(batch)
        self.own_tokens = sum(microbatch.inputs.numel() for microbatch in share)

        def objective(microbatch: Microbatch, output: Any) -> torch.Tensor:
            loss = loss_from(output.logits, microbatch.labels, labels)
            total.add_(loss.detach())
            if self._coefficient == 0:
                return loss
            balancing = self._balancing(microbatch, output) / (len(share) * self._data_mesh.size())
            total_balancing.add_(balancing.detach())
            return loss + self._coefficient * balancing

        with (
            self._mode(is_training=True),
            contextlib.nullcontext()
            if self._has_stepped
            else refusing_sharding_errors(self._description),
        ):
            self._run(share, objective, labels)
        if self._pictures is not None:
            check_pictures(share)
        self._has_stepped = True
        self._budget.check()
        norm = clip_grad_norm_(self.model.parameters(), self._settings.clip or math.inf)
        sums = map(self._summed_over_ranks, (losses, self._loads.take_counts()))
        norm, (loss, balancing), loads = self._read(norm, *sums)
        result = StepResult(
            loss.item(),
            norm.item(),
            balancing.item() if self._coefficient > 0 else None,
            self._loads.imbalances_of(loads),
        )
        self.set_rate(lr)
        update(result)
        self.optimizer.zero_grad()
        return result

    def set_rate(self, lr: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = lr

    def evaluate(self, corpus: Corpus) -> float:
        total = torch.zeros((), device=self.device)

        def add(microbatch: Microbatch, output: Any) -> None:
            total.add_(loss_from(output.logits, microbatch.labels, corpus.summary.labels))

        size = self._micro_batch * self._data_mesh.size()
        size *= 1 if self._pipeline is None else self._pipeline.plan.microbatches
        starts, is_hidden = range(0, len(corpus), size), dist.get_rank() > 0
        with self.prefetcher_for(corpus) as prefetcher:
            batches = (corpus.take(range(at, min(at + size, len(corpus)))) for at in starts)
            shares = (self._microbatches_of(rows, prefetcher) for rows in batches)
            # Pairing makes each share, and so requests its pictures, while the one before it waits.
            pairs = itertools.pairwise(itertools.chain(shares, [[]]))
            for share, _ in ProgressBar(
                pairs, "evaluating", total=len(starts), unit="batch", delay=1, disable=is_hidden
            ):
                with self._mode(is_training=False):
                    self._run(share, add, corpus.summary.labels)
                if prefetcher is not None:
                    check_pictures(share)
        return self._read(self._summed_over_ranks(total))[0].item()

    @contextlib.contextmanager
    def _mode(self, *, is_training: bool) -> Iterator[None]:
        self.model.train(is_training)
        with torch.set_grad_enabled(is_training), Patch() as patch:
            for key, value in self._description.family.settings.items():
                patch.set(self.model.config, key, value)
            yield

    def _try(self, rows: torch.Tensor, prefetcher: Prefetcher | None) -> None:
        """Refuses a model that fails on these rows, which all ranks run."""
        microbatch = Microbatch.of(rows, False, prefetcher).to(self.device)
        with (
            self._mode(is_training=False),
            seeded(self.device),
            refusing_failure(self._description, has_pictures=prefetcher is not None),
        ):
            self._run([microbatch], lambda *_: None, labels=1)

    def _outputs_at(
        self,
        prefetcher: Prefetcher | None,
        rows: torch.Tensor,
        columns: torch.Tensor,
        of_backbone: bool,
    ) -> torch.Tensor | None:
        """Runs a forward for the probe. Where the model allows it, only `columns` get logits."""
        columns = columns.to(self.device)
        can_select = "logits_to_keep" in self._description.arguments
        options: dict[str, Any] = {"logits_to_keep": columns} if can_select else {}
        states: list[torch.Tensor] = []
        found = []

        def keep(_microbatch: Microbatch, output: Any) -> None:
            values = full_tensor(states[-1] if of_backbone else output.logits)[-1]
            found.append(values if can_select and not of_backbone else values[columns])

        backbone = self.model.get_submodule(self._description.backbone)
        with seeded(self.device), Patch() as patch:
            patch.hook(backbone, lambda _, __, output: states.append(output[0]))
            self._run([Microbatch.of(rows, False, prefetcher).to(self.device)], keep, **options)
        return found[0] if found else None

    def _run(
        self,
        share: list[Microbatch],
        loss_of: Callable[[Microbatch, Any], Any],
        labels: int | None = None,
        **options: Any,
    ) -> None:
        """Runs forward, and in grad mode backward. Each microbatch is reduced, to save memory.

        Given the number of `labels` in the whole batch, the outputs are only good for `loss_from`.
        The `options` go to the model.
        """
        has_backward = torch.is_grad_enabled()
        within_budget = self._budget.keep if has_backward else contextlib.nullcontext

        def arguments_for(microbatch: Microbatch, takes_pixels: bool = True) -> dict[str, Any]:
            self.head_loss.labels = microbatch.labels
            return self._arguments_for(microbatch, takes_pixels) | options

        def run_stages(pipeline: Pipeline, part: list[Microbatch]) -> None:
            with within_budget():
                pipeline.run(
                    len(part),
                    lambda stage, index: (
                        (),
                        arguments_for(part[index], cast(ModelStage, stage).takes_pixels),
                    ),
                    lambda index, output: loss_of(part[index], output),
                    has_backward=has_backward,
                )

        with self.head_loss.returned(1 / labels) if labels else contextlib.nullcontext():
            if self._pipeline is not None:
                # Rows that run alone make more microbatches than the schedule has.
                most = self._pipeline.plan.microbatches
                for start in range(0, len(share), most):
                    run_stages(self._pipeline, share[start : start + most])
                return
            for microbatch in share:
                with within_budget():
                    loss = loss_of(microbatch, self.model(**arguments_for(microbatch)))
                    if has_backward:
                        loss.backward()

    def _microbatches_of(
        self, batch: torch.Tensor, prefetcher: Prefetcher | None = None
    ) -> list[Microbatch]:
        size, ranks = self._micro_batch, self._data_mesh.size()
        picture_cost = self._pictures.cost if self._pictures else 0.0
        share = _C.microbatches_for_rank(
            batch, self.batching, self._seq_len, size, self._data_rank, ranks, picture_cost
        )
        # A model that makes its own positions waits for the device to learn that none start again.
        needs_positions = self.device.type != "cpu" and self.batching == _C.Batching.PACKED
        return [Microbatch.of(rows, needs_positions, prefetcher).to(self.device) for rows in share]

    def _summed_over_ranks(self, total: torch.Tensor) -> torch.Tensor:
        for group in self._groups:
            if group.size() > 1 and total.numel() > 0:
                dist.all_reduce(total, group=group)
        return total

    def _read(self, *figures: torch.Tensor) -> list[torch.Tensor]:
        """This is a step's one wait for the device."""
        if self.device.type != "cpu":
            native_group(None).barrier()  # Unlike the device, this can name a rank that is late.
        return download(*figures)

    def _arguments_for(self, microbatch: Microbatch, takes_pixels: bool) -> dict[str, Any]:
        """Returns a forward's arguments. Call it right before, as it also sets the load meter."""
        self._loads.is_token = microbatch.is_token
        arguments: dict[str, Any] = {"input_ids": microbatch.inputs, "use_cache": False}
        if microbatch.positions is not None:
            arguments["position_ids"] = microbatch.positions
        if self._description.has_router_logits:
            arguments["output_router_logits"] = self.model.training and self._coefficient > 0
        return arguments | self._vision.of(microbatch, takes_pixels)

    def _balancing(self, microbatch: Microbatch, output: Any) -> torch.Tensor:
        """Returns the routers' balancing loss over the tokens of all ranks."""
        groups = [_C.Group(group) for group in self._data_mesh.get_all_groups()]
        top_k = self._description.experts_per_token or 0
        return _C.balancing_loss(output.router_logits, top_k, microbatch.is_token, groups)
