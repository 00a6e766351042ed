"""What a primitive declares is true: which values its rules read, and whether it can raise."""

import warnings
from contextlib import suppress

import numpy as np
from test_ops import as_variables, every_sample, prepare

import lazyad as la
from lazyad.graph.gradients import Structured
from lazyad.graph.nodes import ancestors
from lazyad.graph.trees import flatten
from lazyad.ops.declare import PRIMITIVES


def recorded_calls(function, sample):
    """List the primitives' nodes in a sample's value and in its first two derivatives."""
    call, arrays = prepare(function, sample)
    variables = as_variables(arrays)
    ends = results = [y for y in call(*variables) if isinstance(y, la.AbstractNode)]
    for _ in range(2):
        losses = [np.sum(np.real(y * y)) for y in results if y.requires_grad]
        if losses:
            results = la.differentiate(losses, [x for x in variables if x.requires_grad])
            ends = ends + results
    nodes = ancestors(y.node for y in ends)
    distinct = {
        (n.operator, *(str((p.shape, p.dtype, bool(p.sources))) for p in n.inputs)): n
        for n in nodes
        if n.operator in PRIMITIVES and all(p.output is not None for p in (n, *n.inputs))
    }
    return distinct.values()


def filled(like, value):
    """Return a value of the same form, or one that is far out of range if that holds integers."""
    if type(like) is tuple:
        return tuple(filled(part, value) for part in like)
    kind = np.asarray(like).dtype.kind
    value = value if kind in "fc" else ~np.asarray(like) if kind == "b" else -99
    found = np.full_like(like, value)
    return found if isinstance(like, np.ndarray) else type(like)(found)


def applied(rule, node, operands):
    parts = rule(filled(node.output, 1), *operands, **node.params)
    is_joint = rule is node.operator.joint_rule
    return [
        part.add_to(None, parent, False, False) if isinstance(part, Structured) else part
        for part, parent in zip(parts if is_joint else [parts], node.inputs)
    ]


def check_reads(node):
    operator, operands = node.operator, [item.output for item in (node, *node.inputs)]
    rules = operator.rules or [operator.joint_rule]
    for rule, reads, parent in zip(rules, operator.reads, node.inputs):
        if rule is not None and (parent.active or operator.joint_rule):
            poisoned = [x if k in reads else filled(x, np.nan) for k, x in enumerate(operands)]
            found, expected = (flatten(applied(rule, node, xs))[0] for xs in (poisoned, operands))
            np.testing.assert_equal(found, expected, err_msg=str(operator))


def check_never_raises(node):
    for value in np.nan, 0, -1:
        values = [filled(p.output, value) if p.sources else p.output for p in node.inputs]
        values[0] = np.array(values[0]) if node.operator.in_place else values[0]
        node.operator.forward(*values, **node.params)


@every_sample
def test_declarations_hold_on_poisoned_operands(function, sample):
    for node in recorded_calls(function, sample):
        operator = node.operator
        with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
            if node.active and operator.reads and not operator.region_rule:
                with suppress(la.MissingRuleError):
                    check_reads(node)
            may_raise = operator.can_raise and operator.can_raise(*node.inputs, **node.params)
            # These are given only what an earlier call has checked.
            if not may_raise and operator.name not in ("last_writes", "nonzero_positions"):
                check_never_raises(node)


def test_every_primitive_is_fully_declared():
    assert not [op for op in PRIMITIVES if op.infer is None]
    ruled = [op for op in PRIMITIVES if op.rules or op.joint_rule]
    assert not [op for op in ruled if len(op.reads or ()) != (len(op.rules) or 1)]
