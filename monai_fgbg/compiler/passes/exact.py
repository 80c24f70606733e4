"""The pass that folds fixed steps outside of any group, on whole volumes."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..._core.checks import UnsupportedError
from ...ops.tracing import exact_form
from ...runtime.program import Group, Node, Placement, Program, Step, has_patches, is_in_front, steps_of
from ...transforms.compose import runs_in_order
from .groups import LAZY


def fold_exactly(program: Program) -> Program:
    """Give its `exact` op to each fixed step that no group has taken.

    Between such steps, a group that gets whole volumes is dissolved, since it would make a tensor of them twice.
    """
    nodes: list[Node] = []
    for is_fixed, run in itertools.groupby(program.nodes, lambda node: _can_be_exact(program, node)):
        members = list(run)
        dissolves = (
            is_fixed
            and not has_patches(nodes)
            and any(isinstance(node, Step) and not is_in_front(node) for node in members)
        )
        nodes += _with_exact_ops(program, steps_of(members) if dissolves else members)
    return program.with_nodes(nodes)


def _can_be_exact(program: Program, node: Node) -> bool:
    if isinstance(node, Group) and (node.boxes or node.resample_once):
        return False
    return all(step.traits.is_fixed and _exact(program, step).exact for step in steps_of([node]))


def _with_exact_ops(program: Program, nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        is_candidate = isinstance(node, Step) and node.traits.is_fixed and node.placement is not Placement.DEFERRED
        yield _exact(program, node) if isinstance(node, Step) and is_candidate else node


def _exact(program: Program, step: Step) -> Step:
    if step.children:
        children = tuple(_exact(program, child) for child in step.children)
        return replace(step, children=children) if runs_in_order(step.transform) else step
    if step.op is None or program.obstacle:
        return step
    if program.is_lazy and step.traits.can_be_lazy:
        return replace(step, reason=LAZY)
    try:
        return replace(step, exact=exact_form(step.op, step.transform))
    except UnsupportedError as error:
        return replace(step, reason=step.reason or str(error))
