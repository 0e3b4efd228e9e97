import functools
from collections.abc import Iterable
from typing import Any

import torch

from shardwise import lifecycle
from shardwise._C import Plan
from shardwise._checks.first_steps import OnFirstCalls
from shardwise._compat import pytree
from shardwise._pipeline.batch import Batch, Shapes
from shardwise._pipeline.loss import CountFunction, LossFunction, Objective
from shardwise._pipeline.pipeline import Pipeline
from shardwise._pipeline.stage import Stage
from shardwise._pipeline.validation import check_same_batch, validate_step


class Schedule:
    """Runs this rank's stages of a pipeline. Collective, and so are its methods.

    Args:
        stages: What `split` returned, or `Stage`s of your own.
        schedule: "gpipe", "1f1b", "interleaved", "zbv", or a `Plan`.
        microbatches: How many a batch is cut into. A plan has its own number.
        loss_fn: Takes the last stage's output (a split model's logits) and the target of one
            microbatch, and returns their mean loss. By default it is a split model's own loss,
            with the target as `labels`, or else the last stage's output.
        count_fn: Takes a microbatch's target, and returns how many terms that mean has. By default,
            the labels that are not -100.
    """

    def __init__(
        self,
        stages: Stage | Iterable[Stage],
        schedule: str | Plan = "1f1b",
        microbatches: int | None = None,
        loss_fn: LossFunction | None = None,
        *,
        count_fn: CountFunction | None = None,
    ) -> None:
        self._pipeline = Pipeline(stages, schedule, microbatches)
        self._is_split_model = all(one._is_language_model for one in self._pipeline.stages)
        self._loss_fn = loss_fn
        self._count_fn = count_fn
        self._check_batch = {mode: OnFirstCalls(check_same_batch) for mode in (True, False)}

    @property
    def plan(self) -> Plan:
        return self._pipeline.plan

    def step(
        self,
        *args: Any,
        target: Any = None,
        losses: list[torch.Tensor] | None = None,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Forward and backward of one batch. Returns its mean loss, the same on all ranks.

        Tensors are cut by rows, as evenly as they can be. A list of tensors has one for each
        microbatch. Only the first stage needs the inputs, and only the last one the target.

        Args:
            losses: Gets each microbatch's loss, on the last stage's rank.
        """
        loss: torch.Tensor = self._run(args, kwargs, target, losses, has_backward=True)
        return loss

    def eval(
        self,
        *args: Any,
        target: Any = None,
        losses: list[torch.Tensor] | None = None,
        **kwargs: Any,
    ) -> Any:
        """Runs as `step` does, with no backward. It does not call the modules' `eval()`.

        With no target it returns the outputs on the last stage's rank, and None on the others.
        """
        return self._run(args, kwargs, target, losses, has_backward=False)

    def measured_costs(self) -> dict[str, list[float]]:
        """Each stage's mean seconds in the last step, as arguments for `Plan.simulate`."""
        return self._pipeline.executor.measured_costs()

    def _run(
        self,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        target: Any,
        losses: list[torch.Tensor] | None,
        has_backward: bool,
    ) -> Any:
        if self._is_split_model and target is None:
            target = kwargs.pop("labels", None)
        batch = Batch(args, kwargs, target)
        all_shapes, sizes = validate_step(
            self._pipeline, batch, has_backward=has_backward, is_split_model=self._is_split_model
        )
        self._check_batch[has_backward](self._pipeline, batch, self._is_split_model)
        if self._is_split_model:
            batch = self._with_first_inputs(batch, all_shapes)
        pieces = batch.to(self._pipeline.mesh._native.device).cut(sizes)
        run = functools.partial(self._pipeline.run, len(pieces), has_backward=has_backward)

        if not has_backward and "target" not in all_shapes[self.plan.placement[-1]]:
            outputs: dict[int, Any] = {}

            def keep(index: int, output: Any) -> None:
                outputs[index] = output.logits if self._is_split_model else output

            run(lambda _stage, index: (pieces[index].args, pieces[index].kwargs), keep)
            ordered = [outputs[index] for index in sorted(outputs)]
            was_cut = any(isinstance(s, list) for o in all_shapes for name in o for s in o[name])
            return (
                None if not ordered else ordered if was_cut else pytree.tree_map(_joined, *ordered)
            )

        last = self._pipeline.last_stage
        objective = Objective(last, pieces, sizes, self._loss_fn, self._count_fn)
        loss = run(objective.arguments_for, objective.term, replicas=objective.replicas)
        if losses is not None:
            losses[:] = [objective.means[index] for index in sorted(objective.means)]
        return loss

    def _with_first_inputs(self, batch: Batch, all_shapes: list[Shapes]) -> Batch:
        """Shares the first stage's inputs, from which every stage makes its masks and positions."""
        first = self.plan.placement[0]
        if all(all_shapes[first].keys() - {"target"} <= shapes.keys() for shapes in all_shapes):
            return batch
        is_first = self._pipeline.mesh.get_local_rank() == first
        own = Batch(batch.args, batch.kwargs, None).copied_to_cpu() if is_first else None
        inputs = lifecycle.exchange(own, self._pipeline.mesh)[first]
        return batch if is_first or not inputs else Batch(inputs.args, inputs.kwargs, batch.target)


def _joined(*values: Any) -> Any:
    if not isinstance(values[0], torch.Tensor):
        return values[0]
    return torch.cat(values) if values[0].dim() > 0 else torch.stack(values)
