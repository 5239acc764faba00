"""`accelerate`, `freeze`, `restore` and `load_state_dict` take any subclass, and change everything or nothing."""

import abc
import copy
import itertools
import pickle
import sys
import typing
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close
from torch_support import engine_calls

import fusedrnn.torch
from fusedrnn.torch import accelerate, freeze, restore, swapping, weights

X = torch.randn(5, 3, 4, generator=torch.Generator().manual_seed(0))


class Plain:
    pass


class NoSlots:
    __slots__ = ()


class Slots:
    __slots__ = ("note",)


class Module(nn.Module):
    def reset_parameters(self):
        super().reset_parameters()


class Abstract(abc.ABC, nn.LSTM): ...


class Generic(typing.Generic[typing.AnyStr], nn.GRU): ...


class WithPlain(Plain, nn.RNN): ...


class WithNoSlots(NoSlots, nn.LSTMCell): ...


class WithSlots(Slots, nn.GRU): ...


class WithModule(Module, nn.LSTM): ...


class MixinLast(nn.GRUCell, abc.ABC): ...


class OfOurs(abc.ABC, fusedrnn.torch.LSTM): ...


@pytest.mark.parametrize("parametrised", [False, True])
@pytest.mark.parametrize("kind", [Abstract, Generic, WithPlain, WithNoSlots, WithSlots, WithModule, MixinLast, OfOurs])
@pytest.mark.filterwarnings("ignore:not restored, for being derived")
def test_a_subclass_with_a_mixin(kind, parametrised):
    torch.manual_seed(0)
    module = kind(4, 6)
    if parametrised:
        parametrizations.weight_norm(module, next(iter(module.state_dict())))
    expected = module(X[0])
    for convert in (accelerate, restore, freeze, lambda module: pickle.loads(pickle.dumps(module))):
        module = convert(module)
        assert isinstance(module, kind)
        with engine_calls() as calls:
            assert_close(module(X[0]), expected)
        assert len(calls) == (convert is not restore or kind is OfOurs)
    with pytest.raises(RuntimeError, match="no parameters to reset"):
        module.reset_parameters()
    assert type(restore(module)) is kind
    assert_close(module(X[0]), expected)


def assorted():
    torch.manual_seed(0)
    pruned = prune.l1_unstructured(nn.GRUCell(4, 2), "weight_hh", 0.5)
    return nn.ModuleList([Abstract(4, 2), pruned, parametrizations.weight_norm(nn.RNN(4, 2), "weight_ih_l0")])


def identities(model):
    """Of every module's class, of its attributes, and of what is in its dicts and lists."""

    def identity(value):
        items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
        return id(value), value, [(key, identity(item)) for key, item in items]  # `value` keeps its id from reuse

    return [(type(module), identity(vars(module))) for module in model.modules()]


@pytest.mark.parametrize(("before", "convert"), [(restore, accelerate), (restore, freeze), (freeze, restore)])
def test_an_interrupt_at_any_line_changes_nothing(before, convert, monkeypatch):
    model, files = before(assorted()), (swapping.__file__, weights.__file__)
    expected = [module(X[0]) for module in model]
    if convert is freeze:  # only to save time: taking a snapshot changes nothing
        snapshots = {module: swapping._frozen_weights_of(module, "float32") for module in model}
        monkeypatch.setattr(swapping, "_frozen_weights_of", lambda module, _: snapshots[module])
    original, tracer = identities(model), sys.gettrace()

    def interrupt(frame, event, _):
        if frame.f_code is convert.__code__ or frame.f_code.co_filename not in files:
            return None
        if event == "line" and next(lines) == count:
            raise KeyboardInterrupt
        return interrupt

    for count in itertools.count():  # noqa: B007  # `interrupt` reads it
        lines = itertools.count()
        sys.settrace(interrupt)
        try:
            convert(model)
            break
        except KeyboardInterrupt:
            assert identities(model) == original
        finally:
            sys.settrace(tracer)
    assert count > 20
    assert_close([module(X[0]) for module in model], expected)


class Own(nn.GRU):
    def forward(self, x):
        return x


class Final(nn.GRU):
    def __init_subclass__(cls):
        raise TypeError("this class is final")


@pytest.mark.parametrize(
    ("convert", "last"),
    [(accelerate, Own), (accelerate, Final), (freeze, Own), (freeze, Final), (restore, OfOurs)],
)
def test_an_error_in_the_last_module_changes_nothing(convert, last):
    model = (freeze(assorted()) if convert is restore else assorted()).append(last(4, 2))
    expected = [module(X[0]) for module in model]
    original = identities(model)
    with warnings.catch_warnings(action="error"), pytest.raises((UserWarning, TypeError), match=r"not |final"):
        convert(model)
    assert identities(model) == original
    assert_close([module(X[0]) for module in model], expected, rtol=0, atol=0)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize("convert", [accelerate, freeze])
@pytest.mark.parametrize("change", [{"bias_hh_l0": torch.ones(2)}, {"bias_hh_l0": None}, {"other": torch.ones(2)}])
def test_a_bad_state_dict_changes_nothing(change, convert, assign):
    module, other = convert(nn.GRU(4, 6)), nn.GRU(4, 6)
    before, original = copy.deepcopy(module.state_dict()), identities(module)
    given = {name: tensor for name, tensor in (other.state_dict() | change).items() if tensor is not None}
    with pytest.raises(RuntimeError, match=next(iter(change))):
        module.load_state_dict(given, assign=assign)
    assert identities(module) == original
    assert_close(module.state_dict(), before, rtol=0, atol=0)
    module.load_state_dict(other.state_dict(), assign=assign)
    assert_close(module(X), other(X))
