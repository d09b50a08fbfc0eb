"""A program that was written against a release keeps working."""

import inspect

import manual
import pytest
import surface
from torch import nn

import fewmax

PINNED = manual.PINNED.read_text("utf-8").splitlines()


def split(line):
    """A line's name, and its parameters if it has any."""
    name, bracket, parameters = line.partition("(")
    if not bracket:
        return name, {}
    return name, inspect.signature(eval(f"lambda {parameters[:-1]}: 0")).parameters


def unset(parameter):
    """A default may become None, which chooses by the other arguments."""
    return parameter if parameter.default is parameter.empty else parameter.replace(default=None)


def takes_every_call(old, new):
    positional = [name for name, each in old.items() if each.kind <= each.VAR_POSITIONAL]
    added = [each for name, each in new.items() if name not in old]
    return (
        list(new)[: len(positional)] == positional
        and all(new.get(name) in (each, unset(each)) for name, each in old.items())
        and all(each.default is not each.empty for each in added)
    )


@pytest.mark.parametrize(
    ("new", "fits"),
    [
        ("f(a, b=1, e=0, *, d=0, c=2)", True),
        ("f(a, e=0, b=1, *, c=2)", False),
        ("f(a, b=1, *, c=2, d)", False),
        ("f(a, b=0, *, c=2)", False),
        ("f(a, *, b=1, c=2)", False),
        ("f(x, b=1, *, c=2)", False),
        ("f(a, b=1)", False),
    ],
)
def test_what_counts_as_a_break(new, fits):
    assert takes_every_call(split("f(a, b=1, *, c=2)")[1], split(new)[1]) == fits


def test_every_pinned_name_flag_and_call_still_works():
    present = dict(map(split, surface.lines()))
    # An argument of a command may become optional.
    present |= {name.removesuffix("=None"): {} for name in present if " argument " in name}
    # A head's options are attributes of each instance, and not of its class.
    options = {"Head": fewmax.Head(4, 9), "TwoTowerHead": fewmax.TwoTowerHead(4, 9, nn.Identity())}
    options["distributed.ShardedHead"] = options["Head"]
    present |= {f"fewmax.{kind}.{name}": {} for kind in options for name in vars(options[kind])}
    broken = [
        name
        for name, old in map(split, PINNED)
        if name not in present or not takes_every_call(old, present[name])
    ]
    assert not broken


def test_all_that_the_manual_shows_is_pinned():
    assert not set(manual.documented_lines()) - set(PINNED), "run `make names`"


def test_attributes_that_no_signature_shows():
    head = fewmax.Head(4, 9, loss=fewmax.losses.NCE("context"))
    assert [(name, *each.shape) for name, each in head.named_parameters()] == [
        ("weight", 9, 4),
        ("bias", 9),
        ("log_z_weight", 4),
        ("log_z_bias",),
    ]
    assert (head.in_features, head.num_classes, head.loss.log_z) == (4, 9, "context")
    assert (head.sampler.num_classes, head.sampler.num_samples) == (9, 9)
    model = fewmax.vectors.Vectors(["a"], [[2.0]])
    assert (model.words, model.matrix.tolist()) == (["a"], [[2.0]])
