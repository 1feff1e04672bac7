"""Programs written against a release keep working. Run this file to rewrite the list."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

from stochapprox import _cli
from stochapprox._modes import MODES

LIST = Path(__file__).parent.with_name("public_interface.txt")
SUBMODULES = ["compression", "em", "optim", "pk", "plot", "td", "theory"]
MODULES = ["stochapprox", *(f"stochapprox.{name}" for name in SUBMODULES)]


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def members(kind):
    """Methods, properties, fields, and the attributes that the docstring lists."""
    ours = [base for base in kind.__mro__ if base.__module__.startswith("stochapprox")]
    names = {name for base in ours for name in vars(base)}
    names |= (
        {field.name for field in dataclasses.fields(kind)}
        if dataclasses.is_dataclass(kind)
        else set()
    )
    section = re.search(r"Attributes\n-+\n(.*?)(\n\n|$)", inspect.getdoc(kind), re.DOTALL)
    for line in re.findall(r"^\w[\w, ]*", section[1] if section else "", re.MULTILINE):
        names |= set(re.findall(r"\w+", line))
    for name in sorted(name for name in names if name[0] != "_" and not name.endswith("_request")):
        member = getattr(kind, name, None)
        yield name + (signature(member) if inspect.isfunction(member) else "")


def interface():
    built_for_the_user = {
        "Run",
        "Status",
        "Trace",
        "MixedEffectsFit",
        "GradientCompression",
        "Bound",
        "Plan",
        "SpiderPlan",
        "AimingCheck",
        "EstimatorDiagnostics",
        "ConvergenceWarning",
    }
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield path + ("" if name in built_for_the_user else signature(value))
            if inspect.isclass(value):
                yield from (f"{path}.{member}" for member in members(value))
    for name, command in _cli._parser()._subparsers._group_actions[0].choices.items():
        for action in command._actions:
            # Modes may be added. tests/stored/ holds a checkpoint of each that was released.
            choices = [] if action.choices == list(MODES) else action.choices or []
            flags = action.option_strings or [action.metavar]
            yield " ".join(["stochapprox", name, *flags, *choices])


def test_the_interface_is_the_listed_one():
    assert list(interface()) == LIST.read_text("utf-8").splitlines()


def test_the_reference_has_every_public_name():
    page = "\n".join(each.read_text("utf-8") for each in LIST.parents[1].glob("docs/*/*.md"))
    names = [f"{each}.{name}" for each in MODULES for name in importlib.import_module(each).__all__]
    assert sorted(re.findall(r"^::: (\S+)", page, re.MULTILINE)) == sorted(names)


if __name__ == "__main__":
    LIST.write_text("\n".join(interface()) + "\n", "utf-8")
