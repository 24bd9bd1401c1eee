"""The configs that a command would run."""

from importlib import import_module


def planned(name, *arguments):
    return import_module(f"nmt.cli.{name}").main.__self__.plan(list(arguments)).jobs


def composed(name, *arguments):
    (job,) = planned(name, *arguments)
    return job.config
