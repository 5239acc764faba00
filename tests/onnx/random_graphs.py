"""Seeded random graphs of the compiler's operators. ONNX Runtime runs each node as it is added, or rejects it."""

import math
import random
import string

import numpy as np
from compiled_support import model_from, runtime
from onnx import helper

SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 33]
OPSETS = [9, 10, 11, 12, 13, 14, 17, 18, 19, 20, 21, 22, 23]
_MOST_ELEMENTS, _LARGEST_VALUE = 20_000, 300
_MOVES = "reshape transpose slice concat split gather pad expand scatter squeeze".split()  # noqa: SIM905
_ARITHMETIC = "unary binary choice reduce normalise matmul einsum conv pool recurrent resize dft".split()  # noqa: SIM905
KINDS = _MOVES + _ARITHMETIC


class RandomGraph:
    """`values` has every tensor, as ONNX Runtime computed it. Each kind of node has a method."""

    def __init__(self, seed, steps=12, kinds=(*KINDS, "concat", "slice", "binary", "matmul", "conv"), opset=None):
        self.rng, self._numbers = random.Random(seed), np.random.default_rng(seed)
        self.opset, self.nodes = opset or self.rng.choice(OPSETS), []
        self.values, self.feed, self.constants, self._pool, self._exact = {}, {}, {}, [], set()
        self.scales = {}  # the largest value on which each tensor depends, to which its error is proportional
        for _ in range(50 * steps):
            if len(self.nodes) >= steps:
                break
            getattr(self, self.rng.choice(kinds))()
        read = {name for node in self.nodes for name in node.input}
        made = [name for node in self.nodes for name in node.output]
        self.feed = {name: array for name, array in self.feed.items() if name in read}
        self.constants = {name: array for name, array in self.constants.items() if name in read}
        self.outputs = [name for name in made if name not in read]
        others = [*made, *self.feed, *self.constants]
        self.outputs = list(dict.fromkeys(self.outputs + self.rng.sample(others, min(2, len(others)))))
        if made:
            self.nodes.append(helper.make_node("Identity", [self.outputs[0]], ["again"]))
            self.values["again"], self.scales["again"] = self.values[self.outputs[0]], self.scales[self.outputs[0]]
            self.outputs.append("again")

    def model(self):
        return model_from(self.nodes, self.feed, self.outputs, self.constants, self.opset)

    # Tensors

    def given(self, array, constant=True):
        name = f"v{len(self.values)}"
        self.values[name] = (self.constants if constant else self.feed)[name] = array = np.asarray(array)
        self.scales[name] = np.abs(array).max(initial=0) if array.dtype.kind == "f" else 0
        self._exact.add(name)
        return name

    def ints(self, numbers):
        return self.given(np.array(numbers, np.int64))

    def fresh(self, shape, scale=1.0, constant=0.8):
        values = (scale * self._numbers.standard_normal(shape)).astype("f")
        return self.given(values, self.rng.random() < constant)

    def tensor(self, ranks=range(5), empty=0.0):
        """Mostly a recent result, which is reshaped if its rank does not suit."""
        rng, rank = self.rng, self.rng.choice(ranks)
        if self._pool and rng.random() < 0.85:
            name = rng.choice(self._pool[-rng.choice([1, 2, 9]) :])
            if (array := self.values[name]).ndim in ranks and (array.size or empty):
                return name, list(array.shape)
            if array.size and rank:
                return self._reshaped(name, shape := self._factors(array.size, rank)), shape
        while math.prod(shape := [rng.choice(SIZES) for _ in range(rank)]) > 3000:
            pass
        if shape and rng.random() < empty:
            shape[rng.randrange(rank)] = 0
        return self.fresh(shape, constant=0.1), shape

    def like(self, shape):
        """A tensor of this shape, which is cut from an earlier result if there is one."""
        name, size = self.rng.choice(self._pool or [None]), math.prod(shape)
        if name and 0 < size <= self.values[name].size and self.rng.random() < 0.5:
            start = self.rng.randint(0, self.values[name].size - size)
            return self._reshaped(self._sliced(self._reshaped(name, [-1]), [start], [start + size], [0]), shape)
        return self.fresh(shape, constant=0.6)

    def _factors(self, size, rank):
        shape = []
        for _ in range(rank - 1):
            shape.append(self.rng.choice([n for n in range(1, 40) if size % n == 0]))
            size //= shape[-1]
        return self.rng.sample([*shape, size], rank)

    def _axis(self, shape):
        return self.rng.randrange(-len(shape) * (self.opset >= 11), len(shape))

    def _some(self, **choices):
        """Each attribute is left out, or has one of its choices."""
        return {name: self.rng.choice(values) for name, values in choices.items() if values and self.rng.random() < 0.6}

    def _each(self, rank, *choices):
        return [[self.rng.choice(choices) for _ in range(rank)]]

    def add(self, operator, *inputs, count=1, moves=False, **attributes):
        """Returns the name of the first result, or None if the node is invalid or its results are wild."""
        if None in inputs:
            return None
        names = [f"v{len(self.values) + number}" for number in range(count)]
        node, read = helper.make_node(operator, inputs, names, **attributes), [name for name in inputs if name]
        feed = {name: self.values[name] for name in read}
        try:
            results = runtime(model_from([node], feed, names, opset=self.opset), feed)
        except Exception:  # ONNX Runtime's errors have no common class
            return None
        if any(r.size > _MOST_ELEMENTS or not (np.abs(r) < _LARGEST_VALUE).all() for r in results):
            return None
        self.nodes.append(node)
        for name, result in zip(names, results, strict=True):
            self.values[name] = result
            self.scales[name] = max(float(np.abs(result).max(initial=0)), *(self.scales[source] for source in read))
            self._pool += [name] * (result.dtype == np.float32)
            self._exact.update([name] * (moves and self._exact.issuperset(read)))
        return names[0]

    def _with(self, operator, x, since, count=1, moves=True, attributes=(), **lists):
        """The lists are attributes before the opset `since`, and inputs from then on."""
        old = self.opset < since
        inputs = [] if old else map(self.ints, lists.values())
        return self.add(operator, x, *inputs, count=count, moves=moves, **dict(attributes), **(lists if old else {}))

    # Movement

    def _reshaped(self, x, shape):
        return self.add("Reshape", x, self.ints(shape), moves=True)

    def _sliced(self, x, starts, ends, axes, **steps):
        return self._with("Slice", x, 10, starts=starts, ends=ends, axes=axes, **steps)

    def reshape(self):
        x, shape = self.tensor(range(1, 5))
        if self.rng.random() < 0.3:
            return self.add("Flatten", x, moves=True, axis=self._axis(shape))
        if len(shape) == 4 and self.rng.random() < 0.5:
            mode = self._some(mode=["CRD"] * (self.opset >= 11))
            return self.add("DepthToSpace", x, blocksize=2, **mode) or self.add("SpaceToDepth", x, blocksize=2)
        return self._reshaped(x, [-1, *self._factors(math.prod(shape), self.rng.randint(1, 4))[1:]])

    def squeeze(self):
        x, shape = self.tensor(range(1, 4), 0.1)
        self._with("Squeeze" if 1 in shape else "Unsqueeze", x, 13, axes=[self._axis(shape)])

    def transpose(self):
        x, shape = self.tensor(range(2, 5), 0.1)
        self.add("Transpose", x, moves=True, **self._some(perm=[self.rng.sample(range(len(shape)), len(shape))]))

    def slice(self):
        (x, shape), rng = self.tensor(range(1, 5), 0.1), self.rng
        axes = rng.sample(range(len(shape)), rng.randint(1, min(2, len(shape))))
        steps = [rng.choice([1, 1, 2, 3, -1, -2]) if self.opset > 9 else 1 for _ in axes]
        ranges = [
            [rng.choice([0, 1, -shape[axis] // 2, -99]), rng.choice([-1, shape[axis] // 2 + 1, 99])][:: np.sign(step)]
            for axis, step in zip(axes, steps, strict=True)
        ]
        self._sliced(x, *zip(*ranges, strict=True), axes, **({"steps": steps} if self.opset > 9 else {}))

    def concat(self):
        x, shape = self.tensor(range(1, 5), 0.1)
        axis, parts = self._axis(shape), [x] * self.rng.choice([1, 1, 2])
        for _ in range(self.rng.randint(1, 3)):
            shape[axis] = self.rng.choice([0, *SIZES[:12]])
            parts.append(self.like(shape))
        self.add("Concat", *self.rng.sample(parts, len(parts)), moves=True, axis=axis)

    def split(self):
        x, shape = self.tensor(range(1, 5))
        cut = self.rng.randint(0, shape[axis := self._axis(shape)])
        if self.rng.random() < 0.4:
            return self.add("Split", x, count=3, axis=axis, **({"num_outputs": 3} if self.opset >= 18 else {}))
        return self._with("Split", x, 13, 2, attributes={"axis": axis}, split=[cut, shape[axis] - cut])

    def gather(self):
        (x, shape), rng = self.tensor(range(1, 4)), self.rng
        axis, operator = self._axis(shape), rng.choice(["Gather", "Gather", "GatherElements", "GatherND", "Trilu"])
        if operator == "Trilu":
            return self.add(operator, x, self.ints(rng.randint(-3, 3)), **self._some(upper=[0]))
        if operator == "GatherND":
            return self.add(operator, x, self.ints(self._numbers.integers(shape[:2], size=(5, len(shape[:2])))))
        sizes = shape if operator == "GatherElements" else rng.choice([(), (7,), (2, 9)])
        places = self._numbers.integers(-shape[axis] * (self.opset >= 11), shape[axis], sizes)
        return self.add(operator, x, self.ints(places), moves=True, axis=axis)

    def scatter(self):
        x, shape = self.tensor(range(1, 4))
        how = self._some(reduction=["add", "mul"] * (self.opset >= 16) + ["max", "min"] * (self.opset >= 18))
        places = self._numbers.choice(shape[0], self.rng.randint(1, shape[0]), replace=bool(how))
        updates = self.like([len(places), *shape[1:]])
        if self.rng.random() < 0.5:
            return self.add("ScatterND", x, self.ints(places[:, None]), updates, **how)
        places = np.broadcast_to(places, [*shape[:0:-1], len(places)]).T
        return self.add("ScatterElements", x, self.ints(places - shape[0]), updates, **how)

    def pad(self):
        x, shape = self.tensor(range(1, 5))
        mode = self.rng.choice(["constant", "constant", "reflect", "edge", "wrap"][: 4 + (self.opset >= 19)])
        pads = [self.rng.choice([0, 0, 0, 1, 2, 5, -1 * (size > 2)]) for size in shape * 2]
        if self.opset < 11:
            return self.add("Pad", x, mode=mode, pads=pads, **self._some(value=[1.5]))
        return self.add("Pad", x, self.ints(pads), *[self.fresh(())][: self.rng.randrange(2)], moves=True, mode=mode)

    def expand(self):
        x, shape = self.tensor(range(1, 4), 0.1)
        if self.rng.random() < 0.5:
            return self.add("Tile", x, self.ints(*self._each(len(shape), 1, 1, 2, 3)), moves=True)
        return self.add("Expand", x, self.ints([2, *(self.rng.choice(SIZES) if n == 1 else 1 for n in shape)]))

    # Arithmetic

    def unary(self):
        x, _ = self.tensor(empty=0.05)
        plain = "Abs Neg Relu Sigmoid Tanh Erf Exp Softplus Softsign HardSwish Mish Sin Cos Atan Dropout".split()  # noqa: SIM905
        with_alpha = ["Elu", "Celu", "Selu", "HardSigmoid", "LeakyRelu"]
        stepped = ["Floor", "Ceil", "Round", "Sign", "ThresholdedRelu"] * (x in self._exact)
        match operator := self.rng.choice([*plain, *with_alpha, *stepped, "Gelu", "Clip", "Log", "Sqrt", "Pow"]):
            case "Clip" if self.opset < 11:
                self.add(operator, x, **self._some(min=[-0.5], max=[0.7]))
            case "Clip":
                self.add(operator, x, *(self.rng.choice(["", self.fresh(())]) for _ in range(2)))
            case "Log" | "Sqrt" | "Pow":
                positive = self.add("Add", self.add("Abs", x), self.given(np.float32(0.5)))
                exponent = self.rng.choice([self.fresh((), constant=0.5), self.given(np.float32(2))])
                self.add(operator, positive, *[exponent] * (operator == "Pow"))
            case _:
                options = {"alpha": [0.3] * (operator in with_alpha), "approximate": ["tanh"] * (operator == "Gelu")}
                self.add(operator, x, **self._some(**options))

    def _broadcast(self, shape):
        return self.like([self.rng.choice([size, size, 1]) for size in shape[self.rng.choice([0, 0, 1, 2]) :]])

    def binary(self):
        x, shape = self.tensor(empty=0.05)
        operator = self.rng.choice(["Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min", "Sum", "Mean", "PRelu"])
        y = self._broadcast(shape if operator == "PRelu" else [self.rng.choice([1, 5]) if n == 1 else n for n in shape])
        if operator == "Div":
            y = self.add("Add", self.add("Abs", y), self.given(np.float32(1)))
        operands = [x, y] if operator in ("Div", "PRelu") else self.rng.sample([x, y], 2)
        self.add(operator, *operands, *[x] * (operator in ("Max", "Sum", "Mean")))

    def choice(self):
        x, shape = self.tensor()
        test = self.add(
            self.rng.choice(["Greater", "Less", "GreaterOrEqual"]), self.fresh(shape, 1, 0.3), self.fresh(())
        )
        if self.rng.random() < 0.5:
            test = self.add(self.rng.choice(["And", "Or", "Xor"]), test, self.given(self._numbers.random(shape) < 0.5))
        self.add("Where", test, x, self._broadcast(shape)) if self.rng.random() < 0.8 else self.add("Cast", test, to=1)

    def reduce(self):
        (x, shape), rng = self.tensor(range(1, 5), 0.05), self.rng
        kind = rng.choice(
            ["Sum", "Sum", "Mean", "Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp", ""]
        )
        if not kind:
            return self.add("CumSum", x, self.ints(self._axis(shape)), **self._some(exclusive=[1], reverse=[1]))
        axes = [axis - len(shape) * rng.randrange(1 + (self.opset >= 11)) for axis in range(len(shape))]
        lists = self._some(axes=[rng.sample(axes, rng.randint(1, min(2, len(axes))))])
        return self._with(f"Reduce{kind}", x, 13 if kind == "Sum" else 18, 1, False, self._some(keepdims=[0]), **lists)

    def normalise(self):
        x, shape = self.tensor(range(2, 5))
        axis, channels = self._axis(shape), shape[1]
        match kind := self.rng.choice(["Softmax", "LogSoftmax", "Layer", "RMS", "Instance", "Batch", "Group", "Lp"]):
            case "Softmax" | "LogSoftmax":
                return self.add(kind, x, **self._some(axis=[axis]))
            case "Lp":
                away_from_zero = self.add("Sigmoid", self.add("Tanh", x))
                return self.add("LpNormalization", away_from_zero, **self._some(axis=[axis], p=[1]))
            case "Layer" | "Group" if self.opset < (17 if kind == "Layer" else 21):  # only ONNX Runtime has these
                return None
            case "Layer" | "RMS":
                inputs, options = [self.fresh(shape[axis:]) for _ in range(1 + (kind == "Layer"))], {"axis": axis}
            case _:
                inputs = [self.fresh([channels]) for _ in range(2 + (kind == "Batch"))]
                inputs += [self.given(self._numbers.uniform(0.5, 2, channels).astype("f"))] * (kind == "Batch")
                options = {"num_groups": self._factors(channels, 2)[0]} if kind == "Group" else {}
        return self.add(f"{kind}Normalization", x, *inputs, epsilon=0.1, **options)

    def matmul(self):
        (x, shape), rng, n = self.tensor(range(1, 5), 0.05), self.rng, self.rng.choice([*SIZES, 65, 100])
        if rng.random() < 0.2:  # K is long
            x = self.like(shape := [rng.choice(SIZES[:10]), rng.choice([257, 600, 2100])])
        if len(shape) == 2 and rng.random() < 0.6:
            options = self._some(transA=[0, 1], transB=[1], alpha=[0.5], beta=[0.0, 2.0])
            m, k = shape[:: -1 if options.get("transA") else 1]
            w = self.fresh([k, n][:: -1 if "transB" in options else 1], max(k, 1) ** -0.5)
            return self.add("Gemm", x, w, self._broadcast([m, n]), **options)
        batch = [rng.choice([size, 1]) for size in shape[rng.randrange(3) : -2]]
        if len(shape) > 1 and rng.random() < 0.3:
            return self.add("MatMul", self.like([*batch, n, shape[-2]]), x)
        sizes = rng.choice([[*batch, shape[-1], n]] * 5 + [shape[-1:]])
        return self.add("MatMul", x, self.like(sizes) if batch else self.fresh(sizes, max(shape[-1], 1) ** -0.5))

    def einsum(self):
        (x, shape), rng = self.tensor(range(1, 4)), self.rng
        sizes = dict(zip(string.ascii_lowercase, [*shape, rng.choice(SIZES)], strict=False))
        first, second = "".join(sizes)[:-1], "".join(rng.sample(list(sizes), rng.randint(1, len(sizes))))
        letters = sorted(set(first + second))
        result = rng.choice(["", "->" + "".join(rng.sample(letters, rng.randint(0, len(letters))))])
        self.add("Einsum", x, self.like([sizes[name] for name in second]), equation=f"{first},{second}{result}")

    def _window(self, taps):
        rank = len(taps)
        options = self._some(strides=self._each(rank, 1, 2, 3), dilations=self._each(rank, 1, 1, 2))
        if self.rng.random() < 0.35 and np.subtract(options.get("strides", 1), taps).max() < 2:
            return options | {"auto_pad": self.rng.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}
        return options | self._some(pads=self._each(2 * rank, 0, 1, 2))

    def conv(self):
        (x, shape), rng = self.tensor([3, 3, 4, 4, 4, 5]), self.rng
        rank, groups = len(shape) - 2, rng.choice([1, 1, shape[1], self._factors(shape[1], 2)[0]])
        (taps,), outputs = self._each(rank, 1, 2, 3, 5), rng.choice([1, 1, 2, 4] if groups > 3 else SIZES)
        options, sizes = self._window(taps), [groups * outputs, shape[1] // groups, *taps]
        if is_transposed := rng.random() < 0.4:
            sizes[:2], strides = [shape[1], outputs], options.get("strides", [1] * rank)
            options |= self._some(output_padding=[[rng.randrange(stride) for stride in strides]])
            if rng.random() < 0.2:
                options["output_shape"] = [n * s + rng.randint(-1, 1) for n, s in zip(shape[2:], strides, strict=True)]
        w, bias = self.fresh(sizes, (shape[1] // groups * math.prod(taps)) ** -0.5), self.fresh([groups * outputs])
        self.add("Conv" + "Transpose" * is_transposed, x, w, *[bias][: rng.randrange(2)], group=groups, **options)

    def pool(self):
        (x, shape), operator = self.tensor([3, 4]), self.rng.choice(["MaxPool", "AveragePool"])
        if self.rng.random() < 0.15:
            return self.add(f"Global{operator}", x)
        (taps,) = self._each(len(shape) - 2, 1, 2, 3, 3, 5)
        options = self._window(taps) | self._some(ceil_mode=[1] * (self.opset > 9))
        options |= self._some(count_include_pad=[1] * (operator == "AveragePool"))
        if "SAME" in options.get("auto_pad", "") or min(shape[2:]) == 1:  # runtimes would differ
            options.pop("dilations", None)
        sizes = np.reshape(options.get("pads", [0, 0]), (2, -1)).sum(0) + shape[2:]
        if (
            "SAME" not in options.get("auto_pad", "")
            and (np.subtract(taps, 1) * options.get("dilations", 1) >= sizes).any()
        ):
            return None
        return self.add(operator, x, kernel_shape=taps, **options)

    def recurrent(self):
        (x, (_, batch, width)), rng = self.tensor([3]), self.rng
        operator, gates = rng.choice([("RNN", 1), ("GRU", 3), ("GRU", 3), ("LSTM", 4), ("LSTM", 4)])
        options = self._some(direction=["reverse", "bidirectional", "bidirectional"], clip=[None, None, 0.9])
        options |= self._some(linear_before_reset=[1] * (gates == 3), input_forget=[0, 1] * (gates == 4))
        ways, hidden = 1 + (options.get("direction") == "bidirectional"), rng.choice(SIZES)
        if batch * hidden > 600:
            return
        weights = [self.fresh([ways, gates * hidden, k], 0.7 * k**-0.5) for k in (width, hidden)]
        rest = [self.fresh([ways, 2 * gates * hidden]), "", self.like([ways, batch, hidden])]
        rest += [self.like([ways, batch, hidden]), self.fresh([ways, 3 * hidden], 0.3)] if gates == 4 else []
        rest = [rng.choice([name, name, ""]) for name in rest]
        self.add(operator, x, *weights, *rest, count=2 + (gates == 4), hidden_size=hidden, **options)

    def resize(self):
        (x, shape), rng = self.tensor([2, 3, 4]), self.rng
        kept = [1] * min(2, len(shape) - rng.choice([1, 2]))
        scales = kept + self._each(len(shape) - len(kept), 1, 2, 2, 3, 1.5, 1.1, 0.5, 0.6, 0.34)[0]
        given, options = self.given(np.float32(scales)), self._some(mode=["linear", "cubic"][: 1 + (self.opset > 10)])
        if self.opset < 11:
            return self.add("Resize" if self.opset == 10 else "Upsample", x, given, **options)
        ways = ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "tf_crop_and_resize"]
        ways += ["half_pixel_symmetric"] * (self.opset >= 19) + ["tf_half_pixel_for_nn"] * (self.opset < 13)
        options |= self._some(
            coordinate_transformation_mode=ways,
            nearest_mode=["floor", "ceil", "round_prefer_ceil"],
            cubic_coeff_a=[-0.5],
            extrapolation_value=[3.0],
            exclude_outside=[1] * (options.get("mode") == "cubic"),
            antialias=[1] * (self.opset >= 18 and "mode" in options),
        )
        if options.get("coordinate_transformation_mode") == "tf_crop_and_resize":  # runtimes would differ
            options.pop("antialias", None)
        free = len(shape) - len(kept)
        roi = self.given(np.float32([0] * len(kept) + [0.13] * free + kept + self._each(free, 0.81, 1.17)[0]))
        if rng.random() < 0.5:
            return self.add("Resize", x, roi, given, **options)
        sizes = self.ints([max(1, int(size * scale)) for size, scale in zip(shape, scales, strict=True)])
        return self.add("Resize", x, roi, self.given(np.float32([])) if self.opset < 13 else "", sizes, **options)

    def dft(self):
        rng, (_, shape) = self.rng, self.tensor([2])
        x = self.like([min(shape[0], 3), rng.choice([*SIZES[2:], 37, 64, 100]), rng.choice([1, 2])])
        if rng.random() < 0.3:
            length = rng.choice(SIZES)
            window = rng.choice(["", self.fresh([length])])
            return self.add(
                "STFT", x, self.ints(rng.randint(1, 9)), window, self.ints(length), onesided=rng.randrange(2)
            )
        options, length = self._some(inverse=[1], onesided=[1]), rng.choice([*SIZES, 48])
        if len(options) == 2:  # a real signal's length must use every term
            length = 2 * self.values[x].shape[1] + rng.choice([-2, -1, 3])
        return self.add("DFT", x, *[self.ints(length)][: rng.randrange(2)], **options)
