"""Makes up the trace of a part that is not run, from the linear layers in its description."""

from collections.abc import Iterable
from typing import NamedTuple

from shardwise._planner.workload import Allocation, Kind, Operation, Pass, Scaling, Trace

_ELEMENTWISE_PASSES = 4  # Norms, activations and sums go over each output about this often.
_LIVE_OUTPUTS = 3  # So many of the widest are there at once, beside what is saved.


class Layer(NamedTuple):
    inputs: int
    outputs: int
    is_trained: bool
    has_backward: bool = True
    rows_per_token: float = 1


def trace_of_layers(layers: Iterable[Layer], length: int, element_bytes: int) -> Trace:
    """A layer saves its output and half its input, which is what a transformer's come to."""
    saved, widest, operations = 0.0, 0.0, []
    for layer in layers:
        rows, weights = length * layer.rows_per_token, layer.inputs * layer.outputs
        inputs, outputs = (rows * size * element_bytes for size in (layer.inputs, layer.outputs))
        saved += (outputs + inputs / 2) * layer.has_backward
        widest = max(widest, outputs)
        passes = [Pass.FORWARD, *[Pass.INPUT] * layer.has_backward]
        product = Scaling.SPLIT, 2 * rows * weights, inputs + outputs, weights * element_bytes
        for one in passes + [Pass.WEIGHT] * layer.is_trained:
            operations.append(Operation(Kind.PRODUCT, one, *product))
        for one in passes:
            moved = _ELEMENTWISE_PASSES * outputs
            operations.append(Operation(Kind.OTHER, one, Scaling.WHOLE, 0, moved))
    passing = _LIVE_OUTPUTS * widest
    allocations = [
        Allocation(saved, 0, 4, Scaling.WHOLE),
        Allocation(passing, 1, 2, Scaling.WHOLE),
        Allocation(passing * (saved > 0), 2, 3, Scaling.WHOLE),
    ]
    return Trace(length, allocations, 2, operations)


def joined(first: Trace, second: Trace) -> Trace:
    """The trace of two parts of one length, of which backward runs the second first."""
    count = len(second.allocations)

    def in_first(time: int, is_end: bool = False) -> int:
        return time + count * (time >= first.backward + is_end)

    outer = [
        one._replace(born=in_first(one.born), freed=in_first(one.freed, is_end=True))
        for one in first.allocations
    ]
    inner = [
        one._replace(born=one.born + first.backward, freed=one.freed + first.backward)
        for one in second.allocations
    ]
    backward = first.backward + second.backward
    return Trace(first.length, outer + inner, backward, [*first.operations, *second.operations])
