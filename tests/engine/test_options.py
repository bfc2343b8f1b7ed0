"""Our table of the engine's options, and our reading of command lines, against its real parser."""

import contextlib
import io
import json
import logging
import random

import yaml

from moe_autotune.offline.flags import Flags
from moe_autotune.offline.options import name_of
from tests.engine import options_table
from tests.engine.engine import NAME, plugin_module
from tests.engine.forks import forked

TABLE = plugin_module("flags").OPTIONS
OBJECTS = {"vllm": ["--hf-overrides", "--additional-config"], "sglang": []}[NAME]
NUMBERS = {
    "int": ["1", "2", "16", "2048"],
    "size": ["3", "2K", "25.6k", "1M"],
    "SI size": ["3", "2Ki", "25.6k", "1M"],
    "float": ["0.5", "1"],
}
LINES = 1000


@forked
def test_the_table_has_every_flag_and_variable_of_this_release():
    """Generate it anew, and then decide whether `flags.py` should understand what was added."""
    assert options_table.text().splitlines() == options_table.FILE.read_text().splitlines()


def drawable(parser):
    """Returns each flag whose values the engine keeps as they are, with some to choose from."""
    flags = {}
    for word, action in parser._option_string_actions.items():
        option = TABLE.get(word)
        if not option or word in ("--config", "--model", "--model-path", "--model-tag"):
            continue
        if option.takes == "0":
            flags |= {word: []} if option.constant else {}
        elif action.choices and option.takes == "1":
            flags[word] = [str(choice) for choice in action.choices if str(choice) != "None"]
        elif option.type in NUMBERS or (action.type in (str, None) and option.takes == "1"):
            flags[word] = NUMBERS.get(option.type, ["a b", "x=y", "it's"])
    # These gather the values of all their occurrences, or rewrite them. None shapes a layer.
    plain = ("_StoreAction", "_StoreTrueAction", "_StoreFalseAction", "EnableDisableAction")
    kinds = {word: type(parser._option_string_actions[word]).__name__ for word in flags}
    return {w: v for w, v in flags.items() if kinds[w] in (*plain, "BooleanOptionalAction")}


def draw_line(rng, flags, about_moe, file):
    parts = []
    for word in rng.choices([*flags], k=rng.randint(0, 4)) + rng.choices(about_moe, k=3):
        values = rng.choices(flags[word], k=rng.randint(1, 2)) if flags[word] else []
        values = values if TABLE[word].takes in "+*" else values[:1]
        if word.startswith("--") and rng.random() < 0.2:
            word = word[:-1] if rng.random() < 0.5 else "--" + word[2:].replace("-", "_")
        parts.append(
            [f"{word}={values[0]}"] if len(values) == 1 and rng.random() < 0.3 else [word, *values]
        )
    for flag in (flag for flag in OBJECTS if rng.random() < 0.3):
        whole, key = [flag, json.dumps({"a": {"b": 1}})], rng.choice(["a.b", "a.c_d", "e+"])
        parts += rng.sample([whole, [f"{flag}.{key}", "2k"], [f"{flag}.f=[1]"]], rng.randint(1, 3))
    rng.shuffle(parts)
    if rng.random() < 0.2:
        word = rng.choice([word for word in about_moe if word.startswith("--")])
        file.write_text(yaml.safe_dump({word[2:]: rng.choice(flags[word] or [True, False])}))
        parts.append(["--config", str(file)])
    model = rng.choice([["m"], ["--model" if NAME == "vllm" else "--model-path", "m"]])
    is_free = len(model) > 1 or NAME == "vllm"
    parts.insert(rng.randint(0, len(parts)) if is_free and rng.random() < 0.3 else 0, model)
    return [word for part in parts for word in part]


@forked
def test_we_read_seeded_command_lines_as_the_engines_parser_does(tmp_path):
    logging.disable(logging.WARNING)
    parse, parser = options_table.real_parser()
    rng, flags, compared = random.Random(0), drawable(parser), 0
    about_moe = [word for word in flags if TABLE[word].read_by]
    words_by_name = {TABLE[word].name: word for word in (*flags, *OBJECTS)}
    usual = vars(parse(["m"]))
    for _ in range(3 * LINES):
        words, theirs = draw_line(rng, flags, about_moe, tmp_path / "server.yaml"), None
        with contextlib.suppress(SystemExit, ValueError), contextlib.redirect_stderr(io.StringIO()):
            theirs = vars(parse(words))
        model = theirs and (theirs.get("model_tag") or theirs.get("model_path"))
        if model != "m":  # The engine refuses the line, or a list has swallowed the model.
            continue
        ours = Flags(words, TABLE)
        assert [*ours.positional, ours.text("--model")][0] == "m"
        given = {name_of(word, TABLE) for word in ours.passed_over}
        for name, word in words_by_name.items():
            if name in given or theirs.get(name) != usual.get(name):
                assert as_the_engine_has(ours, word, theirs[name]) == theirs[name], (name, words)
        if (compared := compared + 1) == LINES:
            return
    raise AssertionError(f"the engine accepted only {compared} of the lines")


def as_the_engine_has(ours, word, theirs):
    if word in OBJECTS:
        return ours.json(word)
    values = ours.values(word)
    if isinstance(theirs, list) or values is None:
        return values
    # A choice may stand for a number or for a member of an enumeration.
    return theirs if str(getattr(theirs, "value", theirs)) == str(values[0]) else values[0]
