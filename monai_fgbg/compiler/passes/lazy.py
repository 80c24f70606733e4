"""The pass for chains in MONAI's lazy mode, which resamples a run of spatial steps once."""

from __future__ import annotations

from dataclasses import replace

from ...runtime.program import Program, count_fixed


def fold_lazy_moves(program: Program) -> Program:
    """Mark the lazy steps after the front as foldable if they all only crop, flip or turn, which is exact at once."""
    steps = program.steps
    lazy = [step for step in steps[count_fixed(steps) :] if step.traits.can_be_lazy]
    only_moves = all(step.crop or (step.op is not None and step.op.only_reorients) for step in lazy)
    if not (program.is_lazy and program.folds_lazy_moves and only_moves):
        return program
    pending = [step for step in lazy if step.crop is None or step.crop.can_be_pending]
    return program.with_nodes(replace(step, is_lazy=True) if step in pending else step for step in steps)
