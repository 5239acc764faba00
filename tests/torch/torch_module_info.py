"""PyTorch's ModuleInfo cases for its six recurrent modules, under `enable`.

PyTorch's wheels have the cases but not the test/test_modules.py that runs them, so this makes the same checks.
"""

# ruff: noqa: PT009, PT027  (PyTorch's TestCase compares tensors)

import pickle
import warnings
from collections import Counter
from itertools import product

import torch
from torch.testing._internal.common_modules import ModuleErrorEnum, module_db
from torch.testing._internal.common_utils import TestCase, gradcheck, gradgradcheck, noncontiguous_like
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import fusedrnn.torch

case = TestCase()
case.precision = case.rel_tol = 1e-5  # those of test_modules.py


def built(info, sample):
    return info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)


def check_results(module, sample):
    def with_gradients(change):
        given = tree_map_only(torch.Tensor, lambda t: change(t.detach()).requires_grad_(), arguments)
        results = tree_leaves(module(*given))
        arriving = [change(result.detach().cos()) for result in results]
        return results, torch.autograd.grad(results, [*tree_leaves(given), *module.parameters()], arriving)

    arguments = (*sample.forward_input.args, *sample.forward_input.kwargs.values())
    results = module(*arguments)
    if sample.reference_fn is not None:
        case.assertEqual(
            results, sample.reference_fn(module, *sample.forward_input.args, **sample.forward_input.kwargs)
        )
    case.assertEqual(results, pickle.loads(pickle.dumps(module))(*arguments))
    if all(isinstance(value, torch.Tensor) for value in tree_leaves(arguments)):  # unlike a PackedSequence's
        case.assertEqual(with_gradients(noncontiguous_like), with_gradients(torch.clone))


def check_derivatives(info, module, sample):
    def call(*tensors):
        given = iter(tensors)  # the last are the parameters, which gradcheck changes in place
        values = [next(given) if is_variable(leaf) else leaf for leaf in leaves]
        arguments, options = tree_unflatten(values, structure)
        return tuple(filter(is_variable, tree_leaves(module(*arguments, **options))))

    def is_variable(value):
        return isinstance(value, torch.Tensor) and value.is_floating_point()

    leaves, structure = tree_flatten((sample.forward_input.args, sample.forward_input.kwargs))
    variables = [leaf.detach().requires_grad_() for leaf in leaves if is_variable(leaf)]
    for check in (gradcheck, gradgradcheck):
        assert check(call, (*variables, *module.parameters()), nondet_tol=info.gradcheck_nondet_tol)


def check_error(info, error):
    sample = error.module_error_input
    module = None if error.error_on == ModuleErrorEnum.CONSTRUCTION_ERROR else built(info, sample)
    with case.assertRaisesRegex(error.error_type, error.error_regex):
        built(info, sample) if module is None else module(*sample.forward_input.args, **sample.forward_input.kwargs)


def main(every=1):
    """`every` thins out the gradient checks, which take most of a minute."""
    warnings.simplefilter("ignore")
    fusedrnn.torch.enable()
    infos = [info for info in module_db if issubclass(info.module_cls, torch.nn.RNNBase | torch.nn.RNNCellBase)]
    assert len(infos) == 6
    counts = Counter()
    with fusedrnn.torch.explain() as report:
        for info, dtype, training in product(infos, (torch.float32, torch.float64), (True, False)):
            how = {"device": "cpu", "dtype": dtype, "requires_grad": False, "training": training}
            for index, sample in enumerate(info.module_inputs_func(info, **how)):
                module = built(info, sample).to(dtype).train(training)
                check_results(module, sample)
                counts["cases"] += 1
                if dtype == torch.float64 and training and index % every == 0:
                    check_derivatives(info, module, sample)
                    counts["gradient checks"] += 1
            for error in info.module_error_inputs_func(info, **how):
                check_error(info, error)
                counts["errors"] += 1
    assert "PyTorch" not in {row.ran_by for row in report.rows}, report
    print(dict(counts))


if __name__ == "__main__":
    main()
