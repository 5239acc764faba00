"""The oracle for any cell: its function, run on PyTorch's tensors in a plain loop. It never sees a traced program."""

import types
from functools import partial

import numpy as np
import torch

from fusedrnn.backends.reference.dropout import DirectionMasks, mask


class Gates(tuple):
    """Arithmetic goes gate by gate."""

    def __getitem__(self, index):
        found = super().__getitem__(index)
        return Gates(found) if isinstance(index, slice) else found

    def __add__(self, other):
        return gatewise(torch.add)(self, other)

    def __mul__(self, other):
        return gatewise(torch.mul)(self, other)


def gatewise(function):
    def apply(*values):
        if counts := [len(value) for value in values if isinstance(value, Gates)]:
            return Gates(map(apply, *(v if isinstance(v, Gates) else [v] * counts[0] for v in values)))
        return function(
            *(value if torch.is_tensor(value) else torch.tensor(value, dtype=torch.float64) for value in values)
        )

    return apply


def operations(parameters, hidden, output, recurrent_mask):
    """For one step, by the names in fusedrnn.cells."""
    rows_used = {}

    def split(tensor, gates):
        return tensor if gates is None else Gates(tensor.chunk(gates, -1))

    def linear(value, name, gates=None, *, bias=True, projection=False):
        rows = slice(first := rows_used.get(name, 0), first + (gates or 1) * (output if projection else hidden))
        rows_used[name] = rows.stop
        value = value * recurrent_mask(value.shape[-1]) if name == "hh" else value
        return split(
            value @ parameters[f"weight_{name}"][rows].T + (parameters[f"bias_{name}"][rows] if bias else 0), gates
        )

    def layer_norm(value, eps=1e-5):
        whole = torch.cat(torch.broadcast_tensors(*value), -1) if isinstance(value, Gates) else value
        normalised = torch.nn.functional.layer_norm(whole, whole.shape[-1:], eps=eps)
        return split(normalised, len(value) if isinstance(value, Gates) else None)

    names = ("exp", "log", "sqrt", "sigmoid", "tanh", "relu", "minimum", "maximum", "where")
    found = {name: gatewise(getattr(torch, name)) for name in names}
    found["softplus"] = gatewise(partial(torch.nn.functional.softplus, threshold=100))
    found["vector"] = lambda name, gates=None, initial=None: split(parameters[name][None], gates)
    return found | {"linear": linear, "layer_norm": layer_norm}


def on_tensors(function, names):
    """The function, with the operations that it names, or has as defaults, replaced."""
    if isinstance(function, partial):
        return partial(on_tensors(function.func, names), **function.keywords)
    scope = dict(function.__globals__) | names
    if "lstm" in function.__code__.co_names:
        scope["lstm"] = on_tensors(scope["lstm"], names)
    twin = types.FunctionType(function.__code__, scope, closure=function.__closure__)
    twin.__kwdefaults__ = {
        k: names.get(getattr(v, "__name__", ""), v) for k, v in (function.__kwdefaults__ or {}).items()
    }
    return twin


def run(function, layer, parameters, x, states, lengths=None, resets=None, seed=None):
    """y, the final states and their histories. With a `seed` it is a training pass. `layer` gives the options."""
    stack, (steps, batch, _) = layer._stack, x.shape
    running = (
        torch.arange(steps)[:, None, None] < torch.as_tensor([steps] * batch if lengths is None else lengths)[:, None]
    )
    resets = (
        torch.zeros(steps, batch, 1, dtype=bool) if resets is None else torch.as_tensor(resets)[..., None] & running
    )
    finals, histories, x = [], [], torch.where(running, x, 0)
    for number in range(stack.layers):
        if number and seed is not None:
            x = x * torch.tensor(mask(x.shape, number, layer.dropout, seed))
        halves = []
        for direction in range(stack.directions):
            suffix, lane = f"_l{number}{'_reverse' * direction}", number * stack.directions + direction
            own = {name.removesuffix(suffix): p for name, p in parameters.items() if name.endswith(suffix)}
            masks = None if seed is None else DirectionMasks(stack, number, direction, seed)
            backwards = bool(direction) or stack.reverse
            history, final = _lane(
                function, stack, own, masks, x, [s[lane] for s in states], running, resets, backwards
            )
            halves.append(history[0]), histories.append(history), finals.append(final)
        x = torch.cat(halves, -1)
    return (
        x,
        [torch.stack(s) for s in zip(*finals, strict=True)],
        [torch.stack(s, 1) for s in zip(*histories, strict=True)],
    )


def _lane(function, stack, parameters, masks, x, states, running, resets, backwards):
    steps, batch, _ = x.shape
    if masks and stack.weight_dropout:
        parameters["weight_hh"] = parameters["weight_hh"] * torch.tensor(masks.weights(parameters["weight_hh"].shape))

    def recurrent_mask(width):
        return torch.tensor(masks.recurrent(batch, width)) if masks else 1

    history = [None] * steps
    for time in range(steps)[:: -1 if backwards else 1]:
        if (boundary := time + backwards) < steps:
            states = [torch.where(resets[boundary], 0, state) for state in states]
        names = operations(parameters, stack.hidden_size, stack.output_size, recurrent_mask)
        new = on_tensors(function, names)(x[time], *states)
        new = [new] if torch.is_tensor(new) else list(new)
        for index, share in enumerate(stack.zoneout):
            kept = torch.tensor(masks.zoned_out(index, steps, batch)[time], dtype=x.dtype) if masks else share
            new[index] = kept * states[index] + (1 - kept) * new[index]
        states = [torch.where(running[time], after, before) for after, before in zip(new, states, strict=True)]
        history[time] = [torch.where(running[time], state, 0) for state in states]
    return [torch.stack(each) for each in zip(*history, strict=True)], states


def assert_matches_loop(function, layer, steps=5, batch=3, ragged=False, resets=False, seed=0, tolerance=None):
    """Inference, frozen and streamed too, and a training pass with every gradient, against float64."""
    rng, stack, dtype = np.random.default_rng(seed), layer._stack, layer.dtype
    tolerance = tolerance or {"float32": 3e-5, "float64": 1e-11}[dtype.name]
    for array in layer.params.values():
        array += rng.uniform(-0.2, 0.2, array.shape) * (array.ndim == 1)
    x = rng.standard_normal((steps, batch, stack.input_size)).astype(dtype)
    states = [
        rng.uniform(0.1, 1, (stack.layers * stack.directions, batch, w)).astype(dtype) for w in stack.state_widths
    ]
    options = {"resets": rng.random((steps, batch)) < 0.3 if resets else None}
    if ragged:
        options["lengths"] = rng.integers(0, steps + 1, batch)
        x[np.arange(steps)[:, None] >= options["lengths"]] = np.nan

    def state_of(arrays):
        return tuple(arrays) if len(arrays) > 1 else arrays[0]

    def flat(*results):
        return [array for result in results for array in (result if isinstance(result, list | tuple) else [result])]

    def assert_close(ours, theirs):
        for got, want in zip(ours, theirs, strict=True):
            want = want.detach().numpy()
            assert got.shape == want.shape
            assert abs(got - want).max() <= tolerance * abs(want).max()

    leaves = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, *states, *layer.params.values())]
    tensors = (dict(zip(layer.params, leaves[1 + len(states) :], strict=True)), leaves[0], leaves[1 : 1 + len(states)])
    expected, frozen = flat(*run(function, layer, *tensors, **options)), layer.freeze()
    for each in (layer, frozen):
        assert_close(flat(*each(x, state_of(states), history=True, **options)), expected)
    if stack.directions == 1 and not (stack.reverse or ragged or resets):
        stream = frozen.stream(batch)
        stream.set_state(state_of(states))
        assert_close(
            flat(np.stack([stream.step(frame) for frame in x]), stream.get_state()), expected[: 1 + len(states)]
        )

    expected = flat(*run(function, layer, *tensors, **options, seed=seed))
    arriving = [rng.standard_normal(result.shape).astype(dtype) for result in expected]
    gradients = torch.autograd.grad(
        expected, leaves, [torch.tensor(a).double() for a in arriving], materialize_grads=True
    )
    dy, dstate, dhistory = arriving[0], state_of(arriving[1 : 1 + len(states)]), state_of(arriving[1 + len(states) :])
    for recompute in (False, True):
        *results, tape = layer.forward(x, state_of(states), history=True, seed=seed, recompute=recompute, **options)
        assert_close(flat(*results), expected)
        if recompute:
            grads, deltas = layer.backward_data(tape, dy, dstate, dhistory=dhistory)
            layer.backward_weights(deltas, into=grads)
        else:
            grads = layer.backward(tape, dy, dstate, dhistory=dhistory)
        assert_close(flat(grads.x, grads.state, [grads.params[name] for name in layer.params]), gradients)


def random_source(rng):
    """A cell's text. Its values stay moderate, and each product and state is used."""
    count, projects = rng.randint(1, 3), rng.random() < 0.3
    states, lines = [f"s{index}" for index in range(count)], []
    pools = {False: states[projects:], True: states[:projects]}  # by whether they have the projection's width
    unused = {False: [], True: []}

    def define(text, narrow=False, gates=None):
        names = [f"v{len(lines)}_{gate}" for gate in range(gates or 1)]
        lines.append(f"{', '.join(names)}{',' * bool(gates)} = {text}")
        pools[narrow] += names
        unused[narrow].append(names[0])

    def pick(narrow):
        return unused[narrow].pop(0) if unused[narrow] and rng.random() < 0.7 else rng.choice(pools[narrow])

    def product(narrow, projection, name):
        gates = rng.choice([None, 1, 2, 3])
        define(
            f"linear({pick(narrow)}, {name!r}, {gates}, bias={len(name) < 3}, projection={projection})",
            projection,
            gates,
        )

    define(f"linear(x, 'ih', {(gates := rng.randint(1, 4))})", gates=gates)
    if rng.random() < 0.8:
        define(f"linear({rng.choice(['s0', 's0', 'tanh(s0)'])}, 'hh', {(gates := rng.randint(1, 4))})", gates=gates)
    templates = """{a} + {b} ; {a} - 0.5 * {b} ; tanh({a} * {b}) ; {a} / (1.5 + {b} ** 2) ; exp(-abs({a}))
        ; 1 - sigmoid({a}) ; log(0.5 + {a} * {a}) ; sqrt(0.3 + softplus({a})) ; relu({a}) ; minimum({a}, {b})
        ; maximum({a}, 0.1) ; layer_norm({a}, eps=0.1) ; where({a} > {b}, {c}, 0.5) ; where({a} <= 0.2, {b}, -{c})
        ; 2 / (2 + exp(tanh({a}))) ; {a} * sqrt(0.5)"""
    for step in range(rng.randint(4, 10)):
        narrow, choice = projects and rng.random() < 0.3, rng.random()
        if choice < 0.15:
            product(narrow, projects and rng.random() < 0.5, f"w{step}" + "_" * rng.randint(0, 1))
        elif choice < 0.25:
            define(f"{pick(False)} * vector('p{step}', 2)[{rng.randint(0, 1)}]")
        else:
            define(rng.choice(templates.split(";")).strip().format(**{k: pick(narrow) for k in "abc"}), narrow)
    if projects:
        product(False, True, "hr")
    results = [pick(projects and not index) for index in range(count)]
    for narrow in (True, False):  # so that nothing is left unused
        everything = " + ".join(name for name in pools[narrow] if name.endswith("_0"))
        if narrow and projects:
            tail = f"linear({' + '.join(n for n in pools[False] if n.endswith('_0'))}, 'last', projection=True)"
            results[0] = f"tanh({everything} + {tail})"
        elif not projects and not narrow:
            results[rng.randrange(count)] = f"tanh(0.3 * ({everything}))"
    body = "".join(f"    {line}\n" for line in [*lines, f"return {', '.join(results)}"])
    return f"def cell(x, {', '.join(states)}):\n{body}", projects
