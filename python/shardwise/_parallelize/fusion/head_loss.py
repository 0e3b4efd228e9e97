"""Makes a head return lazy logits, so that it is computed together with its cross-entropy."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from shardwise._distributed.devices import upload
from shardwise._dtensor.tensor import DTensor, full_tensor
from shardwise._models.description import Description
from shardwise._nn.changes import Change, Patch, record
from shardwise._nn.layers import has_linear_forward
from shardwise._nn.lazy_logits import IGNORED, LazyDTensorLogits, LazyLogits
from shardwise._nn.missing import present
from shardwise._parallelize.fusion.arguments import fit, is_plain

# While its model is training on labels, a head has a list of the logits that it has returned.
_RETURNED = "_shardwise_returned"


class LazyHead(nn.Module):
    """For a user's own loop. Its logits are lazy while the model is training on `labels`."""

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _RETURNED not in vars(self) or kwargs or len(args) != 1:
            return super().forward(*args, **kwargs)
        tensors = [*args, self.weight, *([] if self.bias is None else [self.bias])]
        if not all(map(is_plain, tensors)):
            return super().forward(*args)
        device = args[0].device.type
        if torch.is_autocast_enabled(device) and args[0].dtype != torch.float64:
            tensors = [one.to(torch.get_autocast_dtype(device)) for one in tensors]
        # In fp16 the gradients would underflow, since they are made before the loss is scaled.
        if not fit(*tensors) or tensors[0].dtype == torch.float16:
            return super().forward(*args)
        hidden, weight, *bias = tensors
        # The caller may read the logits after a step has changed the weights, or freed them.
        weight = weight.clone() if weight is self.weight else weight
        is_split = any(isinstance(one, DTensor) for one in tensors)
        kind = LazyDTensorLogits if is_split else LazyLogits
        logits = kind.of(hidden, weight, bias[0].clone() if bias else None)
        vars(self)[_RETURNED].append(logits)
        return logits


def note_labels(path: str, model: nn.Module, _args: object, kwargs: dict[str, Any]) -> None:
    """A forward pre-hook for a model with a `LazyHead` at `path`."""
    is_wanted = kwargs.get("labels") is not None and model.training and torch.is_grad_enabled()
    if is_wanted and not torch.compiler.is_compiling():
        vars(model.get_submodule(path))[_RETURNED] = []


def forget_labels(path: str, model: nn.Module, *_call: object) -> None:
    if not torch.compiler.is_compiling():
        for logits in vars(model.get_submodule(path)).pop(_RETURNED, ()):
            logits.seal()


class HeadLoss:
    """For the trainer, on any layout. Makes a model return its loss in place of its logits.

    Attributes:
        labels: Those of the forward that comes next.
        is_fused: It is true until a forward shows that the model needs its logits.
    """

    def __init__(self, model: nn.Module, found: Description) -> None:
        self._model = model
        heads = present(model, filter(None, [found.head])).values()
        self._head: Any = next(
            (h for h in heads if has_linear_forward(h) and "forward" not in vars(h)), None
        )
        self.labels = torch.empty(0)
        self.is_fused = self._head is not None

    @contextlib.contextmanager
    def returned(self, scale: float) -> Iterator[None]:
        """The loss is `scale` times the sum. A model that needs its logits returns them as ever."""
        with Patch() as patch:
            if self.is_fused:
                patch.set(self._head, "forward", functools.partial(_lazily, self._head))
                # This runs within the forward, while `fully_shard` has the head's weight in place.
                patch.hook(self._model, functools.partial(self._replace_logits, scale))
            yield

    def _replace_logits(self, scale: float, _model: object, _args: object, output: Any) -> None:
        logits = getattr(output, "logits", None)
        if logits is None or not self.is_fused:  # An earlier stage of a pipeline has run.
            return
        if (
            isinstance(logits, LazyLogits)
            and logits.is_lazy
            and logits.shape[:-1] == self.labels.shape
        ):
            output["logits"] = logits.cross_entropy(self.labels, scale)
        else:
            reason = "the model changes the logits in another way than by scaling or capping"
            record(self._head, Change("the head's loss", reason, is_applied=False))
            del self._head.forward
            self.is_fused = False


def loss_from(logits: torch.Tensor, labels: torch.Tensor, count: int) -> torch.Tensor:
    """The loss for what a model under `HeadLoss.returned` has in place of its logits."""
    if logits.dim() == 0:  # The head has computed the loss itself.
        return full_tensor(logits)
    logits, targets = logits.flatten(0, 1).float(), upload(labels, logits.device).flatten()
    total = F.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")
    return full_tensor(total) / count


def _lazily(head: Any, hidden: torch.Tensor) -> Any:
    if fit(hidden, *head.parameters()):
        return LazyLogits.of(hidden, head.weight, head.bias)
    return type(head).forward(head, hidden)
