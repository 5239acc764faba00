"""A cell's backward step, and what its forward step must keep for it, both derived from the equations.

Backward goes through the stages from last to first. Each is pointwise work that gives the gradients of the
stage's gates (its *deltas*), and then a product that takes them to the gradient of the stage's operand. Every
state, carried value and vector has one buffer for its gradient, which is updated in place. A vector's is summed
over the steps there, and still has a row for each sequence.
"""

from functools import cache
from typing import NamedTuple

from fusedrnn.cells.tracing import Cell
from fusedrnn.jit.differentiation import backpropagate
from fusedrnn.jit.expressions import Expr, constant, in_order, leaf

_CHEAPER_TO_REPEAT = ("constant", "add", "subtract", "multiply", "clamp", "where_positive")


class BackwardStage(NamedTuple):
    reads: dict[Expr, Expr]  # a leaf, and the state or carried value from whose gradient buffer it comes
    writes: dict[Expr, Expr]  # a state or carried value, and its gradient so far
    deltas: tuple[Expr, ...]
    input_deltas: tuple[Expr | None, ...]  # None for the gates that other stages use
    accumulates: bool  # the product adds to its operand's gradient, which the pointwise work has begun


class Derivative(NamedTuple):
    output_gradient: Expr  # the leaf for dy
    stages: tuple[BackwardStage, ...]
    saved: dict[Expr, int]  # the values on the tape, and the forward stage that writes each
    checkpoints: frozenset[Expr]  # those from which the others can be recomputed

    @property
    def shares_deltas(self) -> bool:
        """Whether the input's deltas are those of the first stage, as when the two products are simply added."""
        return self.stages[0].deltas == self.stages[0].input_deltas


@cache
def derive(cell: Cell) -> Derivative:
    output_gradient = leaf("dy")
    begun = set(cell.vectors)
    stages = [_derive_stage(cell, number, output_gradient, begun) for number in reversed(range(len(cell.stages)))]

    # Each forward value belongs to the first stage that has it; a state, to the one that replaces it.
    stage_of = {state: cell.stage_of_state(index) for index, state in enumerate(cell.states)}
    for number, stage in enumerate(cell.stages):
        for node in in_order([*stage.new_states.values(), *stage.carried]):
            stage_of.setdefault(node, number)

    checkpoints = [*cell.states, *(stage.product.operand for stage in cell.stages)]
    kept = {node for node in stage_of if node.operation not in _CHEAPER_TO_REPEAT and node not in cell.vectors}
    kept.update(checkpoints)
    results = [
        node for stage in stages for node in (*stage.writes.values(), *stage.deltas, *stage.input_deltas) if node
    ]
    needed = [node for node in in_order(results, given=kept) if node in kept]
    saved = {node: stage_of[node] for node in [*checkpoints, *needed]}
    return Derivative(output_gradient, tuple(reversed(stages)), saved, frozenset(checkpoints))


def _derive_stage(cell: Cell, number: int, output_gradient: Expr, begun: set[Expr]) -> BackwardStage:
    """`begun` is the values whose buffers later stages have written, and gains those that this one writes."""
    stage = cell.stages[number]
    reads: dict[Expr, Expr] = {}

    def read(owner: Expr) -> Expr:
        reads[gradient := leaf("gradient")] = owner
        return gradient

    seeds = [(node, read(cell.states[index])) for index, node in stage.new_states.items()]
    seeds += [(node, read(node)) for node in stage.carried]
    if 0 in stage.new_states:
        seeds.append((stage.new_states[0], output_gradient))
    earlier = [node for other in cell.stages[:number] for node in other.carried]
    gradients = backpropagate(seeds, inputs=earlier)

    writes = {
        node: gradients[node] + read(node) if node in begun else gradients[node]
        for node in (*cell.states, *earlier, *cell.vectors)
        if node in gradients
    }
    if any(state in writes and cell.stage_of_state(index) < number for index, state in enumerate(cell.states)):
        raise NotImplementedError(f"{cell.name} reads a state in a later stage than the one that replaces it")
    begun.update(writes)
    accumulates = stage.product.operand in begun
    begun.add(stage.product.operand)
    zero, used = constant(0), in_order(node for s in cell.stages for node in (*s.new_states.values(), *s.carried))
    deltas = tuple(gradients.get(gate, zero) for gate in stage.product.results)
    input_deltas = tuple(
        gradients.get(gate, None if number or gate in used else zero) for gate in cell.input_product.results
    )
    return BackwardStage(reads, writes, deltas, input_deltas, accumulates)
