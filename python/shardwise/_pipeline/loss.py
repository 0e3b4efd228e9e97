"""The mean loss over a batch, from the means over its microbatches."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from shardwise._distributed.agreement import all_gather_values
from shardwise._pipeline.batch import Batch
from shardwise._pipeline.stage import Arguments, Stage
from shardwise._utils.containers import tensors_in

_IGNORED = -100

LossFunction = Callable[[Any, Any], torch.Tensor]
CountFunction = Callable[[Any], float | torch.Tensor]


class Objective:
    """The loss of one step. Only the rank that has the `last` stage computes anything.

    Attributes:
        replicas: The groups over which gradients are averaged. The mean is over their tokens too.
        means: The mean loss of each microbatch that has run.
    """

    def __init__(
        self,
        last: Stage | None,
        microbatches: list[Batch],
        rows: list[int],
        loss_fn: LossFunction | None,
        count_fn: CountFunction | None,
    ) -> None:
        self.replicas = [] if last is None else last._replica_groups()
        self.means: dict[int, torch.Tensor] = {}
        self._last = last
        self._microbatches = microbatches
        self._rows = rows
        self._loss_fn = loss_fn
        self._count_fn = count_fn
        self._has_logits = last is not None and last._is_language_model
        self._is_models_own = loss_fn is None and self._has_logits
        self._seen_and_counted: list[tuple[float, float]] = []

    def arguments_for(self, stage: Stage, index: int) -> Arguments:
        batch = self._microbatches[index]
        if self._is_models_own and stage is self._last and self._counts[index] > 0:
            return batch.args, batch.kwargs | {"labels": batch.target}
        return batch.args, batch.kwargs

    def term(self, index: int, output: Any) -> torch.Tensor:
        total, count = self._total, self._counts[index]
        mean = self._mean_of(index, output) if count > 0 else _nothing_of(output)
        if not isinstance(mean, torch.Tensor) or mean.numel() != 1:
            got = tuple(mean.shape) if isinstance(mean, torch.Tensor) else type(mean).__name__
            raise TypeError(f"a microbatch's loss must be one number, got {got}; see loss_fn")
        self.means[index] = mean.detach()
        if len(self.means) == len(self._microbatches):
            self._check_counts()
        precise = mean.reshape(()).to(torch.promote_types(mean.dtype, torch.float32))
        return precise * (count / total if count > 0 else 0)

    @functools.cached_property
    def _counts(self) -> list[float]:
        targets = [batch.target for batch in self._microbatches]
        if self._count_fn is not None:
            return [float(self._count_fn(target)) for target in targets]
        if not isinstance(targets[0], torch.Tensor):
            return [float(rows) for rows in self._rows]
        if self._is_models_own:  # Nothing predicts the first token.
            targets = [target[..., 1:] for target in targets]
        return [t.numel() if t.is_floating_point() else int((t != _IGNORED).sum()) for t in targets]

    @functools.cached_property
    def _total(self) -> float:
        total = sum(self._counts)
        for group in self.replicas:
            total = sum(all_gather_values(total, group)) / group.size()
        return total

    def _mean_of(self, index: int, output: Any) -> Any:
        if self._loss_fn is None:
            return output.loss if self._is_models_own else output
        output = output.logits if self._has_logits else output
        with _TermCounter() as counter:
            mean = self._loss_fn(output, self._microbatches[index].target)
        if self._count_fn is None and len(counter.counts) == 1:
            self._seen_and_counted.append((counter.counts[0], self._counts[index]))
        return mean

    def _check_counts(self) -> None:
        """Raises unless all replicas' counts are proportional to what `loss_fn` divides by."""
        pairs = self._seen_and_counted
        for group in self.replicas:
            pairs = [pair for theirs in all_gather_values(pairs, group) for pair in theirs]
        for (first_seen, first_count), (seen, count) in itertools.pairwise(pairs):
            if seen == 0 or not math.isclose(seen * first_count, first_seen * count, rel_tol=1e-6):
                raise ValueError(
                    f"loss_fn takes the mean of {first_seen:g} and {seen:g} terms in microbatches "
                    f"whose targets have {first_count:g} and {count:g} labels; pass a count_fn "
                    "that counts as it does. If it shifts the labels, that is "
                    "`lambda labels: (labels[:, 1:] != -100).sum()`"
                )


class _TermCounter(TorchFunctionMode):
    """Notes what each mean cross-entropy divides by."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: list[float] = []

    def __torch_function__(
        self, function: Any, _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if function in (F.cross_entropy, F.nll_loss) and kwargs["reduction"] == "mean":
            target, weights = args[1], kwargs["weight"]
            if not target.is_floating_point():
                is_labelled = target != kwargs["ignore_index"]
                terms = is_labelled if weights is None else weights[target[is_labelled]]
                self.counts.append(float(terms.sum()))
        return function(*args, **(kwargs or {}))


def _nothing_of(output: Any) -> torch.Tensor:
    """The loss of a microbatch with no labels. Its backward must run, since other ranks' does."""
    zeros = [(t * 0).sum().float() for t in tensors_in(output) if t.is_floating_point()]
    return sum(zeros[1:], zeros[0]).nan_to_num()
