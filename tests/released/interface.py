"""Lists the public interface as plain data, and finds the changes since a listing that would break a program."""

import importlib
import inspect
from inspect import Parameter
from typing import get_args, get_type_hints

import typer.main

MODULES = ["fusedrnn", *(f"fusedrnn.{name}" for name in ("cells", "torch", "onnx", "keras", "mxnet"))]
READER = ["fusedrnn.bench.results.files.read", "fusedrnn.bench.results.files.ResultFileError"]
_WITHOUT_A_PUBLIC_CONSTRUCTOR = ["fusedrnn.Frozen", "fusedrnn.Stream", "fusedrnn.bench.results.files.ResultFileError"]
_KINDS = {
    Parameter.POSITIONAL_ONLY: "positional",
    Parameter.POSITIONAL_OR_KEYWORD: "either",
    Parameter.KEYWORD_ONLY: "keyword",
    Parameter.VAR_POSITIONAL: "*",
    Parameter.VAR_KEYWORD: "**",
}


def public_names():
    """Each is a dotted name, with what it names."""
    names = [f"{module}.{name}" for module in MODULES for name in importlib.import_module(module).__all__]
    parts = [name.rpartition(".") for name in [*names, *READER]]
    return {f"{module}.{name}": getattr(importlib.import_module(module), name) for module, _, name in parts}


def python_listing(things):
    """By dotted name, the entries of these functions and classes, and of the classes' public members."""
    listing = {}
    for name, thing in things.items():
        if inspect.ismodule(thing):
            listing[name] = {}
        elif not inspect.isclass(thing):
            listing[name] = {"parameters": _parameters(thing)}
        else:
            bases = [base for base in thing.__mro__[1:] if base.__module__.split(".")[0] not in ("fusedrnn", "typing")]
            listing[name] = {"bases": [base.__name__ for base in bases[:-1]]}
            if name not in _WITHOUT_A_PUBLIC_CONSTRUCTOR:
                listing[name]["parameters"] = _parameters(thing)
            listing |= {f"{name}.{member}": _member(thing, member) for member in _members(thing)}
    return listing


def python_breaks(old, things):
    """A member is looked up by its name, so it may have moved to any base class."""
    new, breaks = python_listing(things), []
    for name, before in old.items():
        owner, _, member = name.rpartition(".")
        if inspect.isclass(things.get(owner)) and hasattr(things[owner], member):
            new[name] = _member(things[owner], member)
        if (after := new.get(name)) is None:
            breaks.append(f"{name} is gone")
            continue
        faults = [f"is no longer a {base}" for base in before.get("bases", []) if base not in after.get("bases", [])]
        faults += [f"cannot be {use}" for use in before.get("can be", []) if use not in after.get("can be", [])]
        if "parameters" in before:
            callable_now = "parameters" in after
            faults += _call_breaks(before["parameters"], after["parameters"]) if callable_now else ["cannot be called"]
        breaks += [f"{name} {fault}" for fault in faults]
    return breaks


def _members(kind):
    """What other libraries' base classes define is theirs to change."""
    ours = [base for base in kind.__mro__ if base is kind or base.__module__.split(".")[0] == "fusedrnn"]
    return sorted({name for base in ours for name in vars(base) if name[0] != "_" or name == "__call__"})


def _member(kind, name):
    member = getattr(kind, name)
    if callable(member):
        return {"parameters": _parameters(member)}
    settable = member.fset if isinstance(member, property) else hasattr(member, "__set__")
    return {"can be": ["read", "set"] if settable else ["read"]}


def _parameters(function):
    """Each is its name, its kind, and its default if it has one."""
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name[0] != "_" or "*" in str(p)]
    return [[p.name, _KINDS[p.kind], *([] if p.default is p.empty else [_spelt(p.default)])] for p in parameters]


def _spelt(default):
    return default.__name__ if inspect.isfunction(default) else repr(default)


def _call_breaks(old, new):
    by_name, kinds = {parameter[0]: parameter for parameter in new}, {parameter[1] for parameter in new}
    matched = []
    for index, (name, kind, *default) in enumerate(old):
        if kind in ("*", "**"):
            if kind not in kinds or (kind == "*" and new[index:] and new[index][1] != "*"):
                yield f"no longer takes {kind}{name}"
            continue
        found = (new[index] if new[index:] else None) if kind == "positional" else by_name.get(name)
        matched.append(found)
        if found is None:
            yield f"has lost {name}"
        elif found[1] not in (kind, "either"):
            yield f"takes {name} in fewer ways"
        elif kind == "either" and new.index(found) != index:
            yield f"has moved {name}"
        elif default and (not found[2:] or default not in (found[2:], ["<lambda>"])):
            yield f"has changed the default of {name}"
    yield from (f"now needs {p[0]}" for p in new if p not in matched and len(p) == 2 and "*" not in p[1])


def command_listing(app):
    """An entry for each command, each spelling of its flags, and each of its arguments, which go by position."""

    def entries(name, command):
        yield name, {"runs": getattr(command, "invoke_without_command", True)}
        arguments = [parameter for parameter in command.params if parameter.param_type_name == "argument"]
        yield from ((f"{name} <{number}>", _value(command, argument)) for number, argument in enumerate(arguments, 1))
        for option in (parameter for parameter in command.params if parameter not in arguments):
            yield from ((f"{name} {flag}", _value(command, option)) for flag in [*option.opts, *option.secondary_opts])
        for word, subcommand in getattr(command, "commands", {}).items():
            yield from entries(f"{name} {word}", subcommand)

    return dict(entries("fusedrnn", typer.main.get_command(app)))


def command_breaks(old, app):
    new = command_listing(app)
    breaks = [f"{name} is gone" for name in old if name not in new]
    for name, after in new.items():
        if (before := old.get(name)) is None:
            breaks += [f"{name} is now needed"] if after.get("required") and name.rpartition(" ")[0] in old else []
            continue
        choices, (least, most) = after.get("choices"), (after.get("min"), after.get("max"))
        faults = {
            "no longer runs alone": before.get("runs") and not after.get("runs"),
            "is now needed": after.get("required") and not before.get("required"),
            "can be given only once": before.get("several") and not after.get("several"),
            "has changed its default": not before.get("required") and before.get("default") != after.get("default"),
            "has changed its type": before.get("type") != after.get("type")
            and (after.get("type") != "text" or before.get("type") == "switch"),
            "has lost choices": choices and not ("choices" in before and set(before["choices"]) <= set(choices)),
            "has a higher minimum": least is not None and not before.get("min", -float("inf")) >= least,
            "has a lower maximum": most is not None and not before.get("max", float("inf")) <= most,
        }
        breaks += [f"{name} {fault}" for fault, found in faults.items() if found]
    return breaks


def _value(command, parameter):
    """The type is read from the annotation, since each version of Typer describes it in its own way."""
    parts, default = _parts(get_type_hints(command.callback)[parameter.name]), parameter.default
    limits = getattr(parameter, "type", parameter)
    entry = {
        "type": "switch" if bool in parts else "int" if int in parts else "float" if float in parts else "text",
        "required": parameter.required or None,
        "several": parameter.multiple or parameter.nargs == -1 or None,
        "default": None if default is None or parameter.required else str(default),
        "choices": [str(part) for part in parts if not isinstance(part, type)] or None,
        "min": getattr(limits, "min", None),
        "max": getattr(limits, "max", None),
    }
    return {name: value for name, value in entry.items() if value is not None}


def _parts(annotation):
    return [part for argument in get_args(annotation) for part in _parts(argument)] or [annotation]
