"""Sharding rules for the user's own ops."""

from shardwise import _C
from shardwise._compat import CUSTOM_OPERATOR, Operator, OperatorPacket, operator_name


def register_rule(op: object, rule: str) -> None:
    """Lets a custom op run on shards. `rule` reads like an einsum, such as "...k,nk->...n".

    It has an input term for each argument that takes tensors. A letter may be split, `*` must be
    whole, and `...` stands for leading dimensions. An output that lacks a split letter is a partial
    sum. `op` is a `torch.library.custom_op`, or a `torch.ops` entry.
    """
    op = getattr(op, CUSTOM_OPERATOR, op)
    if isinstance(op, OperatorPacket):
        if len(op.overloads()) != 1:
            raise ValueError(f"{op} has the overloads {op.overloads()}; name one")
        op = getattr(op, op.overloads()[0])
    if not isinstance(op, Operator):
        raise TypeError(f"expected a custom op or an entry of torch.ops, got {op!r}")
    if not isinstance(rule, str):
        raise TypeError(f"a rule is a string such as 'mk,kn->mn', got {rule!r}")
    _C.register_rule(*operator_name(op), rule)
