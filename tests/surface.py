"""What a program can rely on: names, arguments, commands, flags and routes."""

import inspect
from dataclasses import fields

import typer.main

import demur
from demur.base.options import TrainOptions
from demur.cli.main import app
from demur.research.catalogue import shipped
from demur.scores.registry import SCORES
from demur.server.app import create_app
from demur.training.losses import TERMS
from demur.training.recipes import RECIPES


def arguments(function):
    """Those that can be given by position, in order; then `*`; then the others. A required one
    ends in `!`."""
    found = {False: [], True: []}
    for one in inspect.signature(function).parameters.values():
        if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL):
            found[one.kind == one.KEYWORD_ONLY].append(one.name + "!" * (one.default is one.empty))
    return " ".join([*found[False], "*", *found[True]])


def signatures():
    found = {}
    for name in demur.__all__:
        thing = getattr(demur, name)
        if inspect.isfunction(thing) or inspect.isfunction(getattr(thing, "__init__", None)):
            found[name] = arguments(thing)
        ours = [one for one in getattr(thing, "__mro__", ()) if one.__module__.startswith("demur")]
        for member in {member for one in ours for member in vars(one)}:
            if not member.startswith("_"):
                value = getattr(thing, member)
                found[f"{name}.{member}"] = arguments(value) if inspect.isroutine(value) else "*"
    return found


def names(model):
    root = typer.main.get_command(app)
    commands = {"": root, **root.commands}
    found = {
        f"demur {name}".strip(): [
            flag for one in command.params for flag in (*one.opts, *one.secondary_opts)
        ]
        for name, command in commands.items()
    }
    routes = create_app(model).routes
    found |= {
        "names": demur.__all__,
        "options": [option.name for option in fields(TrainOptions)],
        "Model.info": list(model.info()),
        "routes": [f"{method}:{one.path}" for one in routes for method in sorted(one.methods)],
        "scores": list(SCORES),
        "terms": list(TERMS),
        "recipes": list(RECIPES),
        "experiments": [experiment.name for experiment in shipped()],
    }
    return {kind: " ".join(listed) for kind, listed in found.items()}
