"""Keeps the secrets of a server's command, such as its API key, out of all that we print."""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence

MASK = "***"
_SECRET = r"SECRET|PASSW(OR)?D|CREDENTIAL|API_?KEY|ACCESS_KEY|(HF|HUB|API|AUTH|ACCESS)_TOKEN$"
# The engines also take a flag by the beginning of its name.
_SECRET_FLAG = re.compile(rf"{_SECRET}|API_KE?$|^HF_T(O|OK|OKE)?$")
_SECRET_VARIABLE = re.compile(rf"{_SECRET}|(^|(?<!PER)_)(TOKEN|KEY)$|_HEADERS$")
_PASSWORD_IN_URL = re.compile(r"://[^/\s]+@")
_JSON_FIELD = re.compile(r'"([\w-]+)"\s*:\s*"')
_NAMED = re.compile(r"([A-Za-z_]\w*|--[A-Za-z][\w.-]*)=(.*)", re.DOTALL)
_SWITCHES = ("", "0", "1", "true", "false")
_SHORTEST_INHERITED = 8
"""A shorter value of an inherited variable is a placeholder, and may well be a word of ours."""


def variables_for_secrets(
    words: Sequence[str], environ: Mapping[str, str], public: Collection[str] = ()
) -> dict[str, str]:
    """Returns, for each secret among a command's words, the variable to take it from.

    That is a variable which holds it already, or else one named after its flag.
    """
    chosen: dict[str, str] = {}
    for name, secret in _secrets(words):
        if secret not in chosen and secret not in public:
            holders = [n for n in (name, *sorted(environ)) if environ.get(n) == secret]
            numbered = itertools.chain([name], (f"{name}_{n}" for n in itertools.count(2)))
            free = (n for n in numbered if n not in environ and n not in chosen.values())
            chosen[secret] = next(filter(_is_variable, itertools.chain(holders, free)))
    return chosen


def shell_word(word: str, variables: Mapping[str, str]) -> str:
    """Quotes a word for a shell, which is to take a secret from its variable.

    With `:?`, the shell stops if the variable is unset. An empty key would leave a server open.
    """
    named = _NAMED.fullmatch(word)
    name, value = (f"{named[1]}=", named[2]) if named and word not in variables else ("", word)
    return name + (f'"${{{variables[value]}:?}}"' if value in variables else _quoted(value))


def _quoted(word: str) -> str:
    """A control character is written as `$'\\ooo'`, so that a line is safe to print and paste."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        char
        if char.isprintable() and char not in "\\'"
        else "".join(f"\\{byte:03o}" for byte in os.fsencode(char))
        for char in word
    )
    return f"$'{''.join(escaped)}'"


def secrets_in(words: Sequence[str], environ: Mapping[str, str]) -> set[str]:
    """Returns the secrets of these words, which may be quoted commands, and of the variables."""
    found = {secret for _, secret in _secrets(words)}
    for word in words:
        found |= {secret for _, secret in _secrets(_split(word))}
    inherited = _secrets([f"{name}={value}" for name, value in environ.items()])
    return found | {secret for _, secret in inherited if len(secret) >= _SHORTEST_INHERITED}


def masked(text: str, secrets: Collection[str]) -> str:
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = re.sub(rf"(?<![^\W_]){re.escape(secret)}(?![^\W_])", MASK, text)
    return text


def _secrets(words: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Yields each secret value, after the name of its flag or variable. A flag may have several."""
    flag = ""
    for word in words:
        name, value, pattern = flag, word, _SECRET_FLAG
        if word.startswith("--"):
            flag, _, value = word.partition("=")
            name = flag
        elif re.fullmatch(r"-[A-Za-z]{1,4}", word):
            flag, value = word, ""
        elif not _SECRET_FLAG.search(_upper(flag)) and (named := _NAMED.fullmatch(word)):
            name, value, pattern = named[1], named[2], _SECRET_VARIABLE
        is_named_so = pattern.search(_upper(name)) and value.lower() not in _SWITCHES
        has_field = any(_SECRET_FLAG.search(_upper(each)) for each in _JSON_FIELD.findall(value))
        if is_named_so or has_field or _PASSWORD_IN_URL.search(value):
            yield (_upper(name) if _is_variable(_upper(name)) else "SECRET"), value


def _split(command: str) -> list[str]:
    with contextlib.suppress(ValueError):
        return shlex.split(command)
    return [word.strip("'\"") for word in command.split()]


def _upper(name: str) -> str:
    return re.sub(r"\W", "_", name.lstrip("-")).upper()


def _is_variable(name: str) -> bool:
    """A shell changes `_` at every command."""
    return name.isascii() and name.isidentifier() and name != "_"
