"""Muon written plainly, for one process: what the benchmark and the tests compare with."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor

Steps = Sequence[Sequence[float]]

DEFAULT_STEPS: Steps = [(3.4445, -4.7750, 2.0315)] * 5


def orthogonalized(matrix: Tensor, steps: Steps) -> Tensor:
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=1e-7)
    for a, b, c in steps:
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x


class PlainMuon:
    """torch.optim.Muon's defaults in the parameters' dtype. `matrices_of` returns views."""

    def __init__(
        self,
        params: Iterable[Tensor],
        lr: float = 1e-3,
        matrices_of: Callable[[Tensor], Sequence[Tensor]] = lambda p: [p],
        steps: Steps = DEFAULT_STEPS,
    ) -> None:
        self.params, self.lr, self.matrices_of, self.steps = list(params), lr, matrices_of, steps
        self.momenta = [torch.zeros_like(p) for p in self.params]

    @torch.no_grad()
    def step(self) -> None:
        for p, momentum in zip(self.params, self.momenta, strict=True):
            if p.grad is None:
                continue
            direction = p.grad.lerp(momentum.lerp_(p.grad, 0.05), 0.95)
            p.mul_(1 - self.lr * 0.1)
            for weight, matrix in zip(*map(self.matrices_of, (p, direction)), strict=True):
                scale = max(1, matrix.shape[0] / matrix.shape[1]) ** 0.5
                weight.sub_(orthogonalized(matrix, self.steps), alpha=self.lr * scale)
