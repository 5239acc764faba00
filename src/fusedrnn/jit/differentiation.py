"""Reverse-mode differentiation of pointwise equations."""

from collections.abc import Callable, Container, Iterable

from fusedrnn.jit.expressions import Expr, in_order, sigmoid, where_greater, where_positive

# From a node's gradient, the node and its operands, to the operands' gradients. The activations' rules use
# their results, so that no exponential is computed twice.
_RULES: dict[str, Callable[..., tuple[Expr | None, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "subtract": lambda g, y, a, b: (g, 0 - g),
    "multiply": lambda g, y, a, b: (g * b, g * a),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "divide": lambda g, y, a, b: (g / b, 0 - g * y / b),
    "relu": lambda g, y, x: (where_positive(y, g, 0),),
    "softplus": lambda g, y, x: (g * sigmoid(x),),
    "clamp": lambda g, y, x, low, high: (where_positive(low - x, 0, where_positive(x - high, 0, g)), None, None),
    "where_positive": lambda g, y, test, a, b: (None, where_positive(test, g, 0), where_positive(test, 0, g)),
    "where_greater": lambda g, y, a, b, *_: (None, None, *_either(y.operation, a, b, g)),
    "where_at_least": lambda g, y, a, b, *_: (None, None, *_either(y.operation, a, b, g)),
    "maximum": lambda g, y, a, b: (_if_larger(a, b, g), _if_larger(b, a, g)),
    "minimum": lambda g, y, a, b: (_if_larger(b, a, g), _if_larger(a, b, g)),
    "exp": lambda g, y, x: (g * y,),
    "log": lambda g, y, x: (g / x,),
    "sqrt": lambda g, y, x: (g / (y + y),),
    "inverse_sqrt": lambda g, y, x: (g * (y * y * y * -0.5),),
    "mean": lambda g, y, x: (Expr("mean", g),),
    "copy": lambda g, y, x: (g,),
    "stationary": lambda g, y, x: (None,),
}


def _either(comparison: str, a: Expr, b: Expr, gradient: Expr) -> tuple[Expr, Expr]:
    return Expr(comparison, a, b, gradient, 0), Expr(comparison, a, b, 0, gradient)


def _if_larger(a: Expr, b: Expr, gradient: Expr) -> Expr:
    """A tie shares it, as in PyTorch."""
    return where_greater(a, b, gradient, where_greater(b, a, 0, gradient * 0.5))


def backpropagate(seeds: Iterable[tuple[Expr, Expr]], inputs: Container[Expr] = ()) -> dict[Expr, Expr]:
    """Given some nodes' gradients, those of all that they depend on, as far back as leaves and `inputs`."""
    gradients: dict[Expr, Expr] = {}

    def add(node: Expr, gradient: Expr) -> None:
        gradients[node] = gradients[node] + gradient if node in gradients else gradient

    for node, gradient in seeds:
        add(node, gradient)
    for node in reversed(in_order(list(gradients), given=inputs)):
        if node.operands and node in gradients and node not in inputs:
            parts = _RULES[node.operation](gradients[node], node, *node.operands)
            for operand, part in zip(node.operands, parts, strict=True):
                if part is not None:
                    add(operand, part)
    return gradients
