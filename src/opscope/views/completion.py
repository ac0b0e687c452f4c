"""The script with which a shell completes opscope's commands, options and paths."""

import argparse

import shtab

_FILES = ("FILE", "SCRIPT", "PATH")


def completion_script(parser: argparse.ArgumentParser, shell: str) -> str:
    _mark_paths(parser)
    return shtab.complete(parser, shell)


def _mark_paths(parser: argparse.ArgumentParser) -> None:
    for action in parser._actions:
        # A recording is a folder, but a graph file can stand in for one.
        if action.metavar in _FILES or str(action.metavar).startswith("REC"):
            vars(action)["complete"] = shtab.FILE
        elif action.metavar == "DIR":
            vars(action)["complete"] = shtab.DIRECTORY
        elif isinstance(action.choices, dict):
            for command in action.choices.values():
                _mark_paths(command)
