"""The trainer's fused kernels give what the models' own code does."""

import pytest
import torch
import torch.nn.functional as F

from families import FAMILIES, assert_close_gradients, tokens, twins
from models import relative_error
from shardwise._train.fusion import FusedHead, FusedLayers

CPU = torch.device("cpu")


def nodes_of(loss):
    seen, pending = set(), [loss.grad_fn]
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            pending += [following for following, _ in node.next_functions]
    return " ".join(node.name() for node in seen)


KERNELS = {"RmsNorm", "Swiglu", "RotaryEmbedding", "LinearCrossEntropy"}
FUSED = {
    "llama": KERNELS,
    "qwen3": KERNELS,
    "gemma2": {"RotaryEmbedding"},  # Its norm adds one, it gates with GELU, and it caps its logits.
    "gpt2": {"LinearCrossEntropy"},
    "cohere": {"Swiglu"},  # It rotates neighbours, and scales its logits.
}


@pytest.mark.parametrize("family", FAMILIES | FUSED)
def test_a_fused_model_gives_its_own_loss_and_gradients(family):
    model, reference = twins(family)
    inputs, labels = tokens(), tokens(seed=1)
    labels[0, :4] = -100

    def loss_of(logits):
        return F.cross_entropy(logits.mT, labels, reduction="sum") / 7

    wanted = loss_of(reference(inputs).logits)
    wanted.backward()
    head = FusedHead.of(model, lambda: model(inputs))
    with FusedLayers(model, CPU).installed():
        if head is None:
            loss = loss_of(model(inputs).logits)
        else:
            with head.giving_loss(labels, 1 / 7):
                loss = model(inputs).logits
        if family in FUSED:
            assert {name for name in KERNELS if name in nodes_of(loss)} == FUSED[family]
        loss.backward()
    for weight in model.parameters():
        weight.grad = None if weight.grad is None else weight.grad.to_dense()
    assert relative_error(loss, wanted) < 1e-6
    assert_close_gradients(model, reference)
    assert torch.equal(model(inputs).logits, reference(inputs).logits)
