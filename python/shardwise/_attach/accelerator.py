"""What a trainer's `Accelerator` does differently. Its processes are the data-parallel ranks."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import DynamoBackend, recursively_apply
from torch import nn

from shardwise import _C
from shardwise._attach.batches import WHOLE_ROUND, deal_in_turn
from shardwise._attach.models import is_laid_out
from shardwise._attach.settings import Settings
from shardwise._distributed.mesh import DeviceMesh
from shardwise._dtensor.tensor import DTensor
from shardwise._fsdp.module import FSDPModule
from shardwise._nn.changes import Patch
from shardwise._optim.clip import clip_grad_norm_
from shardwise._parallelize.layout import Layout


class AttachedAccelerator(Accelerator):  # type: ignore[misc]
    data_mesh: DeviceMesh | None = None  # Batches differ along it. One process has no mesh.
    tensor_mesh: DeviceMesh | None = None  # Its ranks share a batch.
    round = WHOLE_ROUND  # That of the present batch.
    _has_only_replicas = False

    def adopt(self, layout: Layout, settings: Settings) -> None:
        data = layout.data_mesh
        self.data_mesh = data if data.ndim == 1 else data.flatten()
        self._has_only_replicas = settings.replicate == data.size() > 1
        self.tensor_mesh = layout.tensor_mesh
        if self.tensor_mesh is not None:
            # Otherwise the first rank would split a stream's batches among all ranks.
            self.dataloader_config.dispatch_batches = False

    @property
    def num_processes(self) -> int:
        return 1 if self.data_mesh is None else self.data_mesh.size()

    @property
    def process_index(self) -> int:
        return 0 if self.data_mesh is None else self.data_mesh.get_local_rank()

    def prepare_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """Our models get autocast, but neither DDP nor a compiler around the whole."""
        if not is_laid_out(model):
            return super().prepare_model(model, *args, **kwargs)
        with Patch() as patch:
            patch.set(self.state.dynamo_plugin, "backend", DynamoBackend.NO)
            return super().prepare_model(model, device_placement=False, evaluation_mode=True)

    def prepare_data_loader(self, *args: Any, **kwargs: Any) -> Any:
        loader = super().prepare_data_loader(*args, **kwargs)
        deal_in_turn(loader)
        return loader

    @contextlib.contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        """Shards reduce each microbatch, since waiting would take memory for whole gradients."""
        with contextlib.ExitStack() as waiting:
            if self._has_only_replicas and isinstance(model, FSDPModule):
                model.set_requires_gradient_sync(False)
                waiting.callback(model.set_requires_gradient_sync, True)
            yield

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        super().backward(self.round.weight * loss, **kwargs)

    def clip_grad_norm_(
        self, parameters: Iterable[torch.Tensor], max_norm: float, norm_type: float = 2
    ) -> torch.Tensor:
        self.round = WHOLE_ROUND  # The Trainer calls this after the last batch of every step.
        self.unscale_gradients()
        return clip_grad_norm_(parameters, max_norm, norm_type)

    def gather(self, tensor: Any) -> Any:
        """The ranks may have different numbers of rows, and a filler has none."""

        def rows_of_all(own: torch.Tensor) -> torch.Tensor:
            rows = torch.atleast_1d(own.detach()).to(self.device)
            rows = rows[:0] if self.round.has_filler else rows
            return DTensor.from_local(rows, self.data_mesh, [_C.Shard(0)]).full_tensor()

        if self.num_processes == 1:
            return tensor
        return recursively_apply(rows_of_all, tensor, error_on_other_type=True)
