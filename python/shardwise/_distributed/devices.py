import functools

import torch

from shardwise import _C


@functools.cache
def fastest_dtype(device_type: str) -> torch.dtype:
    """Chooses bf16 if the device multiplies it in hardware, since emulation is slower than fp32."""
    if device_type == "cpu":
        is_native = _C.multiplies_bf16()
    elif device_type == "cuda":
        is_native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        is_native = getattr(getattr(torch, device_type, None), "is_bf16_supported", bool)()
    return torch.bfloat16 if is_native else torch.float32
