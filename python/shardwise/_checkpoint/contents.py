"""What one rank has to save."""

import copy
import functools
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from shardwise._checkpoint import encoding, naming
from shardwise._checkpoint.manifest_file import Group, Metadata, OptimizerState
from shardwise._checkpoint.shards import Shard, materialized, shard_of
from shardwise._compat import version_of
from shardwise._dtensor.interop import TorchDTensorConverter
from shardwise._dtensor.tensor import is_dtensor

# The attribute in which rank 0's model may have a value for the manifest's `carried`. Its tensors
# never change, so a save in the background needs no copy of them.
PASSTHROUGH = "_shardwise_carried"
# The attribute in which each rank's model may have the manifest's `base`.
BASE = "_shardwise_base"


class Contents:
    def __init__(
        self, model: nn.Module | None, optimizer: Optimizer | None, extra: Any, rank: int
    ) -> None:
        self.rank = rank  # This is its place among the ranks that save.
        naming.check_arguments(model, optimizer)
        self.shards: dict[str, Shard] = {}
        # Ranks may disagree on these plain tensors, such as running statistics.
        self.unshared: set[str] = set()
        self._convert = TorchDTensorConverter()
        self._seen: dict[torch.Tensor, str] = {}

        bare = None if model is None else naming.unwrapped(model)
        self.metadata = Metadata(
            model=None if bare is None else self._of_model(bare),
            optimizer=None if optimizer is None else self._of_optimizer(optimizer, model),
            extra=encoding.encode(extra, "extra", self._store_extra),
            transformers=naming.transformers_description(bare) if rank == 0 else None,
        )
        if (base := getattr(bare, BASE, None)) is not None:
            self.metadata["base"] = base
        self._changing = list(self.shards)
        self._borrowed: dict[str, int] = {}  # The version of each shard that is not copied.
        if rank == 0 and (passthrough := getattr(bare, PASSTHROUGH, None)) is not None:
            self.metadata["carried"] = encoding.encode(passthrough, "carried", self._store)
        self._seen.clear()

    def snapshot(self, may_borrow: bool) -> None:
        """Copies the tensors to host memory, so that training may change them during the save.

        Args:
            may_borrow: Whether to leave alone those on the CPU that only an optimizer changes.
        """
        for name in self._changing:
            shard = self.shards[name]
            if may_borrow and shard.local.is_cpu and name not in self.unshared:
                self._borrowed[name] = version_of(shard.local)
            else:
                local = shard.local.to("cpu", copy=True, memory_format=torch.contiguous_format)
                self.shards[name] = shard._replace(local=local)

    @property
    def buffers(self) -> set[str]:
        """The tensors that something else than an optimizer may change."""
        return self.unshared.intersection(self._changing)

    def copy_buffers(self) -> None:
        for name in self.buffers:
            self.shards[name] = self.shards[name]._replace(local=self.shards[name].local.clone())

    def with_extra(self, extra: Any) -> "Contents":
        """Returns other contents with the same model and optimizer, which a save may use up."""
        other = copy.copy(self)
        other.shards, other.unshared, other._seen = dict(self.shards), set(self.unshared), {}
        other.metadata = copy.deepcopy(self.metadata)
        other.metadata["extra"] = encoding.encode(extra, "extra", other._store_extra)
        return other

    def check_borrowed(self) -> None:
        for name, version in self._borrowed.items():
            if version_of(self.shards[name].local) != version:
                raise ValueError(f"{name} was changed while it was being saved")

    def _store(self, tensor: torch.Tensor, place: str, is_shared: bool = False) -> str:
        if tensor in self._seen:  # A tied tensor is stored once.
            return self._seen[tensor]
        name = place
        while name in self.shards:
            name += "'"
        self._seen[tensor] = name
        self.shards[name] = shard_of(materialized(tensor, place), self._convert)
        if not (is_shared or is_dtensor(tensor) or isinstance(tensor, nn.Parameter)):
            self.unshared.add(name)
        return name

    def _store_extra(self, tensor: torch.Tensor, place: str) -> str:
        return self._store(tensor, place) if self.rank == 0 or is_dtensor(tensor) else place

    def _of_model(self, model: nn.Module) -> dict[str, Any]:
        state = {naming.plain_name(k): v for k, v in model.state_dict(keep_vars=True).items()}
        left_out = getattr(model, BASE, {}).get("weights", ())
        own = (key for key in state if key not in left_out)
        return {key: encoding.encode(state[key], f"model/{key}", self._store) for key in own}

    def _of_optimizer(self, optimizer: Optimizer, model: nn.Module | None) -> OptimizerState:
        def encoded(values: dict[str, Any], place: str) -> dict[str, Any]:
            store = functools.partial(self._store, is_shared=True)
            return {
                key: encoding.encode(value, f"optimizer/{place}/{key}", store)
                for key, value in values.items()
                if key not in ("params", "param_names")
            }

        own = optimizer.state_dict()
        saved = OptimizerState(groups=[], state={})
        for group, kind, names in zip(
            own["param_groups"],
            naming.group_kinds(optimizer),
            naming.parameter_names(model, optimizer),
            strict=True,
        ):
            settings = encoded(group, str(len(saved["groups"])))
            saved["groups"].append(Group(kind=kind, parameters=names, settings=settings))
            for index, name in zip(group["params"], names, strict=True):
                if state := own["state"].get(index):
                    saved["state"][name] = encoded(state, name)
        return saved


def merged(parts: list[Metadata]) -> Metadata:
    """Ranks may have different parts of a model. Of what several have, the first one's counts."""
    whole, *others = parts
    for other in others:
        if other["model"] is not None:
            ours = whole["model"] = whole["model"] or {}
            ours |= {key: value for key, value in other["model"].items() if key not in ours}
        if other["optimizer"] is not None:
            whole["optimizer"] = _merged_optimizers(whole["optimizer"], other["optimizer"])
    return whole


def _merged_optimizers(first: OptimizerState | None, second: OptimizerState) -> OptimizerState:
    if first is None:
        return second
    kinds = [[group["kind"] for group in one["groups"]] for one in (first, second)]
    if kinds[0] != kinds[1]:
        raise ValueError(f"the ranks' optimizers have different groups: {kinds[0]} and {kinds[1]}")
    for group, other in zip(first["groups"], second["groups"], strict=True):
        group["parameters"] = list(dict.fromkeys(group["parameters"] + other["parameters"]))
    first["state"] = second["state"] | first["state"]
    return first
