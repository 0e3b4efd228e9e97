"""The private names of other libraries that Shardwise needs, and their version differences.

No other module uses any, so a new release of torch or transformers is checked against this one.
"""

import functools
import os
import pkgutil
import threading
from collections.abc import Callable, Collection
from operator import attrgetter
from types import ModuleType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import nn
from torch._C._distributed_c10d import (
    FileStore as FileStore,
    HashStore as HashStore,
    PrefixStore as PrefixStore,
)
from torch._library import effects
from torch._subclasses import fake_tensor
from torch.nn.utils import clip_grad, parametrize
from torch.optim import optimizer
from torch.utils import _foreach_utils, _pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

# Modules. Writing to a table runs no hook or check, and a table keeps its Nones and duplicates.
parameter_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_parameters")
buffer_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_buffers")
child_table: Callable[[nn.Module], dict[str, Any]] = attrgetter("_modules")
non_persistent_buffers: Callable[[nn.Module], set[str]] = attrgetter("_non_persistent_buffers_set")


def forward_hooks_of(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


Convolution = nn.modules.conv._ConvNd
# What torch.compile and activation checkpointing call the module that they wrap.
COMPILED, CHECKPOINTED = "_orig_mod", "_checkpoint_wrapped_module"
COMPILED_CALL = "_compiled_call_impl"  # The attribute that `Module.compile` sets.
EXTRA_STATE = "_extra_state"  # How the key of a module's extra state ends in a state dict.


def side_effects_only_in_forward() -> Any:
    """A context in which a compiled recomputation may change Python objects, but only once."""
    return torch._dynamo.config.patch(skip_fwd_side_effects_in_bwd_under_checkpoint=True)


def is_from_compiler(error: BaseException) -> bool:
    return type(error).__module__.startswith(("torch._dynamo", "torch._inductor"))


class ConversionAware(nn.Module):
    """Lets a subclass act around `to`, `to_empty`, `float` and the like."""

    def _around_conversion(self, convert: Callable[[], object]) -> None:
        convert()

    def _apply(self, *args: Any, **kwargs: Any) -> Self:
        self._around_conversion(functools.partial(super()._apply, *args, **kwargs))
        return self


# Tensors, operators and autograd.
pytree = _pytree
Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket
operator_name: Callable[[Any], tuple[str, str]] = attrgetter(
    "_schema.name", "_schema.overload_name"
)
schema_of: Callable[[Any], Any] = attrgetter("_schema")
CUSTOM_OPERATOR = "_opoverload"  # The attribute of a `custom_op` that has its operator.
IS_PARAMETER = "_is_param"  # The attribute that makes any tensor count as a parameter.
version_of: Callable[[torch.Tensor], int] = attrgetter("_version")
FakeTensorMode = fake_tensor.FakeTensorMode
STATIC_DIMS = "_dynamo_static_indices"  # The dimensions whose sizes torch.compile takes as fixed.
UntraceableError = fake_tensor.UnsupportedOperatorException  # It ends a graph, and is no failure.
compile_context = torch._guards.CompileContext.try_get
# This is None outside of a call to a compiled function.
frame_compiler = torch._C._dynamo.eval_frame.get_eval_frame_callback
no_torch_function: Any = torch._C._disabled_torch_function_impl
make_wrapper_subclass: Any = torch.Tensor._make_wrapper_subclass
cast_operator = torch.ops.aten._to_copy.default
graph_task_id = torch._C._current_graph_task_id  # It is negative outside of backward.
top_saved_tensors_hooks = torch._C._autograd._top_saved_tensors_default_hooks
pop_saved_tensors_hooks = torch._C._autograd._pop_saved_tensors_default_hooks
push_saved_tensors_hooks = torch._C._autograd._push_saved_tensors_default_hooks
load_state_dict_hooks: Callable[[optimizer.Optimizer], tuple[Any, Any]] = attrgetter(
    "_optimizer_load_state_dict_pre_hooks", "_optimizer_load_state_dict_post_hooks"
)
# torch's optimizers and clipping use foreach and fused ops only on the types in these lists.
FOREACH_TYPES = optimizer._foreach_supported_types, _foreach_utils._foreach_supported_types


def share_gradient_hooks(old: torch.Tensor, new: torch.Tensor) -> None:
    """Gives a parameter the hooks of the one that it replaces. Their handles still remove them."""
    if old._backward_hooks:
        new._backward_hooks = old._backward_hooks
    if old._post_accumulate_grad_hooks:
        new._post_accumulate_grad_hooks = old._post_accumulate_grad_hooks


# PyTorch's DTensor and process groups.
local_tensor_of: Callable[[Any], torch.Tensor] = attrgetter("_local_tensor")
spec_of: Callable[[Any], Any] = attrgetter("_spec")
strided_shard_in: Callable[[ModuleType], Any] = attrgetter("_StridedShard")
devices_of: Callable[[dist.ProcessGroup], list[torch.device]] = attrgetter("_device_types")
group_registry: Callable[[], Any] = functools.partial(getattr, dist.distributed_c10d, "_world")
default_store = dist.distributed_c10d._get_default_store
abort_all_groups = dist.distributed_c10d._abort_process_group
root_mesh_of = dist.device_mesh.DeviceMesh._get_root_mesh
exit_at_once = os._exit
at_thread_shutdown = threading._register_atexit  # type: ignore[attr-defined]


def awaited(tensor: torch.Tensor) -> torch.Tensor:
    """The result of a functional collective once it has arrived. Others are returned as given."""
    from torch.distributed._functional_collectives import AsyncCollectiveTensor

    return tensor.wait() if isinstance(tensor, AsyncCollectiveTensor) else tensor


def keep_in_order(operator: Operator) -> None:
    """Tells torch.compile to neither drop nor reorder the calls of `operator`."""
    torch.library._register_effectful_op(operator, effects.EffectType.ORDERED)


# Functions of torch that Shardwise wraps, since they have no point of extension.
STATE_DICT_HELPERS = _HELPERS = "torch.distributed.checkpoint.state_dict"
STAGER = "torch.distributed.checkpoint._state_dict_stager"
_AOT = "torch._functorch._aot_autograd"
_WRAPPED = {
    "scale gradients": [(clip_grad.__name__, "_clip_grads_with_norm_")],
    "set parametrized": [(parametrize.__name__, "_maybe_set")],
    "swap on conversion": [(nn.Module.__module__, "is_traceable_wrapper_subclass")],
    "save effects": [("torch._functorch.partitioners", "force_save_effectful_ops")],
    "take tangent": [(f"{_AOT}.runtime_wrappers:AOTDispatchAutograd", "process_runtime_tangent")],
    "get state": [(_HELPERS, "_get_model_state_dict"), (_HELPERS, "_get_optim_state_dict")],
    "load state": [(_HELPERS, "_load_model_state_dict"), (_HELPERS, "_load_optim_state_dict")],
    "gather state": [(_HELPERS, "_gather_state_dict")],
    "offload state": [(_HELPERS, "_offload_state_dict_to_cpu")],
    "create state": [(_HELPERS, "_init_optim_state")],
    "distribute state": [(_HELPERS, "_distribute_state_dict")],
    "broadcast state": [("torch.distributed._state_dict_utils", "_broadcast_tensors")],
    "stage tensor": [(f"{STAGER}:StateDictStager", "_offload_tensor")],
}


@functools.cache
def wrap(purpose: str, wrapper: Callable[..., Any]) -> None:
    """Replaces torch's functions for `purpose` with `wrapper`, which gets the original first."""
    for path, name in _WRAPPED[purpose]:
        owner = pkgutil.resolve_name(path)
        setattr(owner, name, _wrapped(getattr(owner, name), wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    """Unlike a partial, a function can be a method."""
    return lambda *args, **kwargs: wrapper(original, *args, **kwargs)


# Attributes of transformers' models and configs.
ATTENTION_IMPLEMENTATION = "_attn_implementation"
INITIALISER = "_init_weights"
IS_INITIALISED = "_is_hf_initialized"  # The initialiser passes over a tensor that has this.
GENERATES_IN_STEP = "_is_fsdp_managed_module"  # With it, ranks end `generate` together.
NAME_OR_PATH = "_name_or_path"
WEIGHT_CONVERSIONS = "_weight_conversions"
FROM_MODEL_CONFIG = "_from_model_config"  # An argument of `GenerationConfig.from_pretrained`.
builder_of: Callable[[type], Callable[..., Any]] = attrgetter("_from_config")
known_absence_in: Callable[[ModuleType], object] = attrgetter("_CACHED_NO_EXIST")  # Of the hub.


def _declared(attribute: str) -> Callable[[nn.Module], Collection[str]]:
    return lambda model: getattr(model, attribute, None) or ()


block_classes = _declared("_no_split_modules")
float32_patterns = _declared("_keep_in_fp32_modules_strict")
unquantized_patterns = _declared("_keep_in_fp32_modules")
optional_weights = _declared("_keys_to_ignore_on_load_missing")
surplus_weights = _declared("_keys_to_ignore_on_load_unexpected")
unsaved_weights = _declared("_keys_to_ignore_on_save")


def uses_attention_interface(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def recomputation_switch(model: Any, action: str) -> Any:
    """Finds the method to "enable" or "disable" recomputation, which newer releases renamed."""
    older = getattr(model, f"gradient_checkpointing_{action}", None)
    return getattr(model, f"activation_checkpointing_{action}", older)


# transformers' Trainer, accelerate and TRL.
DEVICE_SETUP = "_setup_devices"  # The cached property of the arguments that starts the ranks.
TRAINER_LOOP = {"train", "_inner_training_loop", "_prepare_for_training", "_run_epoch"}
# Globals of the forward that TRL gives a model. Where the second is true, it drops unlabelled rows.
TRL_HEAD, TRL_SKIPS_UNLABELLED = "_ChunkedLogProbFunction", "_use_triton"


def unprepare(model: nn.Module) -> None:
    """Takes back accelerate's autocast. Its own way would take TRL's forward off as well."""
    vars(model).pop("_is_accelerate_prepared", None)
    original = vars(model).pop("_original_forward", None)
    # A later trainer of TRL has put a forward of its own around the autocast, and that must stay.
    outermost = type(getattr(model.forward, "__wrapped__", None)).__name__
    if original is not None and outermost == "ConvertOutputsToFp32":
        model.forward = original


def saves_only_adapters(model: nn.Module) -> bool:
    """A model into which peft has only injected adapters has a `peft_config`, but saves it all."""
    is_wrapper = hasattr(type(model), "get_base_model")
    return is_wrapper or bool(vars(model).get("_hf_peft_config_loaded"))


class CheckpointAwareTrainer:
    """Lets a mixin act around the steps of saving and loading, which the Trainer keeps private."""

    def _save_checkpoint(self: Any, *args: Any, **kwargs: Any) -> None:
        self._around_checkpoint(functools.partial(_next(self)._save_checkpoint, *args, **kwargs))

    def _save(self: Any, output_dir: str | None = None, state_dict: object = None) -> None:
        folder = output_dir or self.args.output_dir
        self._around_saving_model(functools.partial(_next(self)._save, folder), folder, state_dict)

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        save = functools.partial(_next(self)._save_optimizer_and_scheduler, output_dir)
        self._around_saving_optimizer(save, output_dir)

    def _save_rng_state(self: Any, output_dir: str) -> None:
        self._around_saving_random_state(functools.partial(_next(self)._save_rng_state, output_dir))

    def _load_from_checkpoint(self: Any, checkpoint: str, *args: Any) -> None:
        load = functools.partial(_next(self)._load_from_checkpoint, checkpoint, *args)
        self._around_loading_model(load, checkpoint)

    def _load_best_model(self: Any) -> None:
        self._around_loading_model(_next(self)._load_best_model, self.state.best_model_checkpoint)

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str) -> None:
        self._load_optimizer(checkpoint)


def _next(trainer: Any) -> Any:
    return super(CheckpointAwareTrainer, trainer)
