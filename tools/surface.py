"""All that is public: the names in each `__all__`, their members, and the commands."""

import inspect
from collections.abc import Iterator
from types import ModuleType
from typing import Any

import typer

import fewmax
from fewmax import cli

TORCHS_OWN = ("extra_repr", "profile_hook_step", "train")  # overridden, but documented by PyTorch
PROTOCOLS = ("__call__", "__contains__", "__getitem__", "__iter__", "__len__")


def modules() -> list[ModuleType]:
    named = (getattr(fewmax, name) for name in fewmax.__all__)
    return [fewmax, *filter(inspect.ismodule, named)]


def exports(module: ModuleType) -> Iterator[tuple[str, Any]]:
    for name in module.__all__:
        if not inspect.ismodule(value := getattr(module, name)):
            yield f"{module.__name__}.{name}", value


def members(kind: Any) -> Iterator[tuple[str, Any]]:
    """What a class has from fewmax's own classes."""
    seen = {*TORCHS_OWN, *getattr(kind, "__dataclass_fields__", ())}
    for owner in kind.__mro__ if inspect.isclass(kind) else ():
        for name in vars(owner) if owner.__module__.startswith("fewmax") else ():
            if name not in seen and (name in PROTOCOLS or not name.startswith("_")):
                seen.add(name)
                if hasattr(kind, name):  # a subclass may have taken it away
                    yield name, getattr(kind, name)


def signature(value: Any) -> str:
    """The parameters with their defaults, or nothing for what cannot be called."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
        return ""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def commands(name: str = "fewmax", command: Any = None) -> Iterator[tuple[str, Any]]:
    command = command or typer.main.get_command(cli.app)
    yield name, command
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(f"{name} {word}", child)


def lines() -> list[str]:
    """One for each name, argument of a command, and flag."""
    found = []
    for name, value in (pair for module in modules() for pair in exports(module)):
        is_built_by_users = value not in (fewmax.lm.LanguageModel, fewmax.lm.DecoderState)
        found.append(name + signature(value) * is_built_by_users)
        found += [f"{name}.{member}{signature(each)}" for member, each in members(value)]
    for name, command in commands():
        found.append(name)
        for place, each in enumerate(command.params, 1):
            label = each.opts[0] if each.param_type_name == "option" else f"argument {place}"
            found.append(f"{name} {label}" + ("" if each.required else f"={each.default!r}"))
    return found
