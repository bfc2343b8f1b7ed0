"""Generates a plugin's `options.csv` from the engine's real parser and from its source.

usage: TEST_ENGINE=vllm python -m tests.engine.options_table
"""

import argparse
import contextlib
import csv
import importlib.util
import io
import re
from pathlib import Path

from moe_autotune.offline.options import Option
from tests import ROOT
from tests.engine.engine import NAME, plugin_module

FILE = ROOT / f"plugins/moe_autotune_{NAME}/options.csv"
FOLDERS = {
    "vllm": ("model_executor/layers/fused_moe", "model_executor/layers/quantization"),
    "sglang": ("srt/layers/moe", "srt/layers/quantization"),
}[NAME]
READ = r"(?:_config|server_args|get_[a-z]+\(\)(?:\.[a-z_]+)?)\.([a-z_0-9]+)\b(?![.(])"
"""How the engines' layers read an option."""
ABOUT_MOE = r"moe|expert|quantiz|offload|eplb|all2all|a2a|(^|_)(dbo|ep)(_|$)"
"""Options with such a name reach the layers through other code, too."""


def real_parser():
    """Returns a function that parses the words after the engine's `serve`, and the parser."""
    symbols = plugin_module("symbols")
    if NAME == "vllm":
        whole = symbols.Parser()
        parser = symbols.ServeSubcommand().subparser_init(whole.add_subparsers())
        return lambda words: whole.parse_args(["serve", *words]), parser
    parser = argparse.ArgumentParser()
    symbols.ServerArgs.add_cli_args(parser)
    plugin_module("plugin").add_our_flags(parser)

    def parse(words):
        words = words if words[0].startswith("-") else ["--model-path", *words]
        merge = symbols.ConfigMerger(parser).merge_config_with_args
        return parser.parse_args(merge(words) if "--config" in words else words)

    return parse, parser


def type_of(action):
    """It is told by what the action's function makes of some words."""

    def read(word):
        with contextlib.suppress(Exception):
            return action.type(word)

    if action.type is None or isinstance(read("7"), bool) or read("auto") is not None:
        return "text"
    if read("25.6k") == 25600:
        return "SI size" if read("1Ki") == 1024 else "size"
    return "float" if read("0.5") == 0.5 else "int" if read("2000") == 2000 else "text"


def constant_of(parser, action, flag):
    """Returns what a flag without a value stores. A flag that the engine has removed has none."""
    namespace = argparse.Namespace()
    with contextlib.suppress(Exception, SystemExit), contextlib.redirect_stderr(io.StringIO()):
        action(parser, namespace, action.const if action.nargs else [], flag)
    return str(getattr(namespace, action.dest, ""))


def options():
    _, parser = real_parser()
    package = Path(importlib.util.find_spec(NAME).origin).parent
    files = (file for folder in FOLDERS for file in (package / folder).rglob("*.py"))
    source = "\n".join(file.read_text() for file in files)
    read = set(re.findall(READ, source))
    for flag, action in sorted(parser._option_string_actions.items()):
        if action.dest != "help":
            takes = "1" if action.nargs is None else str(action.nargs)
            constant = constant_of(parser, action, flag) if takes in ("0", "?") else ""
            is_read = action.dest in read or re.search(ABOUT_MOE, action.dest)
            is_read = is_read and not flag.startswith("--moe-autotune")
            yield Option(flag, action.dest, takes, type_of(action), constant, "moe" * bool(is_read))
    for variable in sorted(set(re.findall(rf"\b{NAME.upper()}_[A-Z0-9_]+", source))):
        yield Option(variable, variable, "", "", "", "moe")


def text():
    table = io.StringIO()
    csv.writer(table, lineterminator="\n").writerows([Option._fields, *options()])
    return table.getvalue()


if __name__ == "__main__":
    FILE.write_text(text())
