"""The passes that apply the rules to a chain: at once if it alone is at fault, and else by added steps."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...rules.chain import Link
from ...rules.moves import boxes_left_behind
from ...runtime.fused import Fused
from ...runtime.program import Group, Node, Program, Step, added_step, has_patches, is_in_front, steps_of
from ..checks import ChainChecks, Checked, links_of
from ..fixed_steps import Alone, Around

RULES_STEP = "rules"
_NEED_THEIR_CHAIN = {"Invert", "SaveImage", "LoadImage"}  # only `FoldingCompose` corrects or checks them in full


def refuse_stray_boxes(program: Program) -> Program:
    """Refuse a step that runs as it is at each fetch, and moves the image of some detection boxes but not them."""
    for node in program.nodes:
        if isinstance(node, Step) and not is_in_front(node) and (boxes := node.box_path.left_behind):
            boxes_left_behind(node.name, boxes.key, node.reason)
    return program


def add_checks(program: Program) -> Program:
    """Check the input of the steps after the front where the prepared case cannot tell, as after a user's own step."""
    nodes, front = program.nodes, len(list(itertools.takewhile(is_in_front, program.nodes)))
    stages = [Fused([node]) if isinstance(node, Group) else node.wrapper or node.transform for node in nodes]
    by_node = [list(links_of(stage, None if program.is_lazy else False)) for stage in stages]
    links = [link for own in by_node for link in own]
    starts = [0, *itertools.accumulate(map(len, by_node))]
    runs = list(_runs_alone(nodes, front, by_node))
    alone = {at for run, has_rules in runs if has_rules for at in run}
    # A step of ours between two groups would part them, and one before a lazy step would have MONAI resample there.
    is_eager = [isinstance(node, Step) and not (program.is_lazy and node.traits.can_be_lazy) for node in nodes]
    spare = {starts[at]: at for at in range(front + 1, len(nodes) + 1) if any(is_eager[at - 1 : at + 1])}
    free = {
        *range(starts[front] + 1),
        *(position for at in alone for position in range(starts[at], starts[at + 1] + 1)),
    }
    checks = ChainChecks(links, starts[front], frozenset(free), frozenset(spare))
    checked = {spare[position]: position for position in checks.found if position not in free}

    wrappers: dict[int, Alone] = {}
    for run, has_rules in runs:
        cuts = [run.start, *(at for at in run[1:] if at in checked), run.stop]
        for first, stop in itertools.pairwise(cuts):
            around = Around(links[: starts[first]], links[starts[stop] :]) if has_rules else None
            wrappers |= dict.fromkeys(range(first, stop), Alone(steps_of(nodes[first:stop]), around))

    def with_checks() -> Iterator[Node]:
        for at, node in enumerate((*nodes, None)):
            if at in checked:
                stage = Checked(checks, checked[at], has_patches(nodes[:at]))
                yield added_step(RULES_STEP, stage, "so that the rules see the input of the next steps")
            if at in wrappers and isinstance(node, Step):
                yield replace(node, wrapper=wrappers[at])
            elif node is not None:
                yield node

    return program.with_nodes(with_checks())


def _runs_alone(nodes: Sequence[Node], front: int, links: Sequence[Sequence[Link]]) -> Iterator[tuple[range, bool]]:
    """The runs of fixed steps after the `front` that need a chain of their own, and whether that applies the rules."""

    def needs_rules(at: int) -> bool:
        return any(link.family in _NEED_THEIR_CHAIN for link in links[at])

    def is_alone(at: int) -> bool:
        node = nodes[at]
        if not (isinstance(node, Step) and node.traits.is_fixed):
            return False
        return needs_rules(at) or any(leaf.exact for leaf in node.leaves())

    for are_alone, members in itertools.groupby(range(front, len(nodes)), is_alone):
        if are_alone:
            run = list(members)
            yield range(run[0], run[-1] + 1), any(map(needs_rules, run))
