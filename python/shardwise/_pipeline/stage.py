from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import torch
import torch.distributed as dist
from torch import nn

from shardwise._distributed.mesh import AnyMesh, mesh_1d
from shardwise._dtensor.tensor import is_dtensor
from shardwise._nn.changes import Change, changes_of

# What one stage passes to the next.
Values: TypeAlias = Sequence[torch.Tensor | None]
Arguments: TypeAlias = tuple[Sequence[Any], dict[str, Any]]


class Stage:
    """A module of your own as one stage of a pipeline over a 1-D mesh.

    The first stage is called with a step's positional arguments, and any other with what the one
    before returned: a tensor, or a tuple of tensors, DTensors and Nones. Each gets the step's
    keyword arguments.

    Args:
        index: Its place in the pipeline, from 0.
        tied: The paths of parameters that other stages have too, each under a common key.
    """

    # Whether the last stage takes `labels`, and returns an object with a `loss` and `logits`.
    _is_language_model = False

    def __init__(
        self,
        module: nn.Module,
        index: int,
        mesh: AnyMesh | None = None,
        *,
        tied: Mapping[str, str] | None = None,
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"a stage is an nn.Module, got a {type(module).__name__}")
        self.module = module
        self.index = index
        self._mesh = mesh_1d(mesh, "a pipeline")
        self._tied = dict(tied or {})

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        return self.module.named_parameters()

    def parameters(self) -> Iterator[nn.Parameter]:
        return (parameter for _, parameter in self.named_parameters())

    def __repr__(self) -> str:
        return f"Stage({self.index}, {type(self.module).__name__})"

    def _forward(self, received: Values, arguments: Arguments) -> Any:
        args, kwargs = arguments
        return self.module(*(args if self.index == 0 else received), **kwargs)

    def _tied_parameters(self) -> dict[str, nn.Parameter]:
        return {key: self.module.get_parameter(path) for key, path in self._tied.items()}

    def _replica_groups(self) -> list[dist.ProcessGroup]:
        """Returns the groups over which `fully_shard` averages this stage's gradients."""
        meshes = (change.mesh for change in self._changes() if change.name == "fully_shard")
        return [] if (mesh := next(meshes, None)) is None else mesh.get_all_groups()

    def _groups(self) -> list[dist.ProcessGroup]:
        """Returns all groups in which this stage communicates, as far as its modules show."""
        spread: Iterator[Any] = filter(is_dtensor, self.module.parameters())
        meshes = [*(p.device_mesh for p in spread), *(c.mesh for c in self._changes() if c.mesh)]
        return [group for mesh in dict.fromkeys(meshes) for group in mesh.get_all_groups()]

    def _changes(self) -> Iterator[Change]:
        return (change for module in self.module.modules() for change in changes_of(module))


def as_values(output: Any, source: str) -> Values:
    values = output if isinstance(output, tuple | list) else [output]
    for value in values:
        if not isinstance(value, torch.Tensor | None):
            raise TypeError(
                f"{source} returned a {type(value).__name__}; what goes to the next stage must be "
                "a tensor, or a flat tuple of tensors and Nones"
            )
    return values
