"""Describe rlmesh's public interface as JSON, and find what one description breaks of another.

    PYTHONPATH=. python tests/interface.py [RECORD...] > FILE.json

Run in a checkout's root, it describes that checkout. It leaves out the entries that stand
unchanged in a RECORD. An entry is named by the way that a program reaches it, such as
`rlmesh.Config.rollout.prompts` or `rlmesh.Experiment.pools().target`, so a class that is not
exported may be renamed or moved.
"""

import argparse
import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import os
import re
import runpy
import sys
import typing
from pathlib import Path
from unittest import mock

MODULES = ("rlmesh", "rlmesh.rewards", "rlmesh.configs")
COMMANDS = (
    "-m rlmesh.train",
    "-m rlmesh.eval",
    "-m rlmesh.export",
    "-m rlmesh.replay",
    "-m rlmesh.scale",
    "-m rlmesh.worker",
    "-m rlmesh.doctor",
    "-m rlmesh.report",
    "tests/integration_tests.py",
    "scripts/loss_compare.py",
)
# Programs get these from rlmesh and pass them on, but neither make one nor look inside.
OPAQUE = ("rlmesh.Conversation()", "rlmesh.Sample.origin")
PROTOCOL_METHODS = ("__enter__", "__exit__", "__aenter__", "__aexit__", "_repr_html_")
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")
VARIADIC = ("VAR_POSITIONAL", "VAR_KEYWORD")


def describe():
    """Return an entry for each public name, attribute, registered config, command and flag."""
    entries = {}
    exported = {}
    for module_name in MODULES:
        module = importlib.import_module(module_name)
        exported |= {f"{module_name}.{name}": getattr(module, name) for name in module.__all__}
    for path, value in exported.items():
        if inspect.isclass(value):
            entries |= describe_class(path, value, exported.values())
        elif inspect.ismodule(value):
            entries[path] = {"kind": "module"}
        else:
            entries[path] = describe_function(value)
    for line in output_of("-m rlmesh.train", "--list").splitlines():
        entries[f"python -m rlmesh.train --config {line.split()[0]}"] = {"kind": "config"}
    for command in COMMANDS:
        entries |= describe_command(command)
    # tyro makes these flags of the config's fields, whose entries have the defaults and choices.
    for flag in re.findall(r"--[a-z][\w.-]*\w", output_of("-m rlmesh.train", "--help")):
        entries.setdefault(f"python -m rlmesh.train {flag}", {"kind": "flag"})
    return entries


def describe_function(function):
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = [] if parameter.default is parameter.empty else [repr(parameter.default)]
        if parameter.name != "self":
            parameters.append([parameter.name, parameter.kind.name, *default])
    kind = "async function" if inspect.iscoroutinefunction(function) else "function"
    return {"kind": kind, "parameters": parameters}


def describe_class(path, cls, exported):
    if issubclass(cls, BaseException):
        return {path: {"kind": "exception", "bases": [base.__name__ for base in cls.__mro__[1:]]}}
    entries = {path: {"kind": "class"}}
    if f"{path}()" not in OPAQUE:
        entries[path] = describe_function(cls) | {"kind": "class"}
    add_attributes(entries, path, cls, exported)
    return entries


def add_attributes(entries, path, cls, exported):
    """Add a class's fields, properties and methods, and those of the records that they return."""
    hints = {}
    if dataclasses.is_dataclass(cls):
        entries.setdefault(path, {})["fields"] = [field.name for field in dataclasses.fields(cls)]
        for field in dataclasses.fields(cls):
            entries[f"{path}.{field.name}"] = describe_field(field)
            hints[f"{path}.{field.name}"] = field.type
    elif hasattr(cls, "_fields"):
        entries.setdefault(path, {})["tuple"] = list(cls._fields)
    for name, member in inspect.getmembers(cls):
        if isinstance(member, property) and not name.startswith("_"):
            entries[f"{path}.{name}"] = {"kind": "attribute"}
        elif inspect.isfunction(member) and (not name.startswith("_") or name in PROTOCOL_METHODS):
            entries[f"{path}.{name}"] = describe_function(member)
            hints[f"{path}.{name}()"] = member.__annotations__.get("return")
    for inner_path, hint in hints.items():
        for inner in classes_in(hint):
            is_own = inner.__module__.startswith("rlmesh.")
            if is_own and inner not in exported and inner_path not in OPAQUE:
                add_attributes(entries, inner_path, inner, exported)


def describe_field(field):
    entry = {"kind": "attribute"}
    if field.default is not dataclasses.MISSING:
        entry["default"] = repr(field.default)
    elif field.default_factory in (dict, list):
        entry["default"] = repr(field.default_factory())
    if choices := choices_in(field.type):
        entry["choices"] = choices
    return entry


def classes_in(hint):
    inner = [cls for argument in typing.get_args(hint) for cls in classes_in(argument)]
    return [hint] if inspect.isclass(hint) and not inner else inner


def choices_in(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for argument in typing.get_args(hint) for choice in choices_in(argument)]


def describe_command(command):
    """Describe the parser that a command reaches without arguments, and stop the command there."""
    parsers = []
    parse_known_args = argparse.ArgumentParser.parse_known_args

    def capture(parser, *args, **kwargs):
        parsers.append(parser)
        raise SystemExit

    def capture_known(parser, *args, **kwargs):
        """A parser without --help may only pick out some flags, ahead of the command's own."""
        parsers.append(parser)
        if parser.add_help:
            raise SystemExit
        return parse_known_args(parser, *args, **kwargs)

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_args", capture),
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", capture_known),
        mock.patch.object(argparse.ArgumentParser, "parse_intermixed_args", capture),
    ):
        output_of(command)
    positionals = []
    required = []
    entries = {}
    for action in parsers[-1]._actions:
        if action.help == argparse.SUPPRESS:  # rlmesh passes it to its own processes
            continue
        if not action.option_strings:
            positionals.append(action.nargs)
        elif action.required:
            required.append(action.option_strings[0])
        for flag in action.option_strings:
            entry = {"kind": "flag", "nargs": action.nargs, "default": str(action.default)}
            if action.choices:
                entry["choices"] = list(action.choices)
            entries[f"python {command} {flag}"] = entry
    usage = {"kind": "command", "positionals": positionals, "required": required}
    return {f"python {command}": usage, **entries}


def output_of(command, *arguments):
    """Run a command in this process as `python` would, and return what it prints."""
    with (
        mock.patch.object(sys, "argv", [command, *arguments]),
        mock.patch.object(sys, "path", [str(Path(command).parent), *sys.path]),
        mock.patch.dict(os.environ, COLUMNS="400"),  # so that no flag is wrapped
        contextlib.redirect_stdout(io.StringIO()) as output,
        contextlib.suppress(SystemExit),
    ):
        if command.startswith("-m "):
            runpy.run_module(command.removeprefix("-m "), run_name="__main__")
        else:
            runpy.run_path(command, run_name="__main__")
    return output.getvalue()


def breaks(recorded, present):
    """Yield a sentence for each recorded use that the present interface no longer accepts."""
    for path, old in recorded.items():
        if path not in present:
            yield f"{path} is gone"
            continue
        for key, value in old.items():
            new = present[path].get(key)
            if not is_compatible(key, value, new):
                yield f"{path} had {key} {value}, and now has {new}"


def is_compatible(key, old, new):
    if old == new or new is None:
        return old == new
    if key == "parameters":
        return accepts_the_same_calls(old, new)
    if key == "fields":
        return [name for name in new if name in old] == old
    if key in ("choices", "bases"):
        return set(old) <= set(new)
    if key == "required":
        return set(new) <= set(old)
    if key == "positionals":
        return new[: len(old)] == old and all(nargs in ("?", "*") for nargs in new[len(old) :])
    return False


def accepts_the_same_calls(old, new):
    """Return whether every call with the old parameters binds the same values with the new ones."""
    old_order = [name for name, kind, *_ in old if kind in POSITIONAL]
    new_order = [name for name, kind, *_ in new if kind in POSITIONAL]
    if new_order[: len(old_order)] != old_order:
        return False
    remaining = {name: (kind, default) for name, kind, *default in new}
    for name, kind, *default in old:
        if name not in remaining:
            return False
        new_kind, new_default = remaining.pop(name)
        if new_kind != kind and (new_kind != "POSITIONAL_OR_KEYWORD" or kind in VARIADIC):
            return False
        if default and new_default != default:
            return False
    return all(default or kind in VARIADIC for kind, default in remaining.values())


def main():
    recorded = {}
    for file in sys.argv[1:]:
        recorded |= json.loads(Path(file).read_text())
    lines = [
        f"{json.dumps(path)}: {json.dumps(entry)}"
        for path, entry in describe().items()
        if recorded.get(path) != entry
    ]
    print("{\n" + ",\n".join(lines) + "\n}")


if __name__ == "__main__":
    main()
