"""Reads a server's command through the programs that may stand before it, such as `env`."""

import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from moe_autotune.errors import InputError
from moe_autotune.settings import SWITCH

_ASSIGNMENT = re.compile(r"[A-Za-z_]\w*=")
_OPERATOR = re.compile(r"[12&]?>>?(&[12])?|<|\|[|&]?|&&?|;")
_SHELLS = ("sh", "bash", "dash", "zsh")
_CONTAINERS = ("docker", "podman", "nerdctl")
_ELSEWHERE = (*_CONTAINERS, "sudo", "ssh", "kubectl")
"""What such a program starts gets none of our variables, and may not see our files."""
_CONTAINER_SWITCH = re.compile(
    r"-[ditPq]+|--(rm|detach|interactive|tty|privileged|init|read-only|publish-all|quiet|replace)"
    r"|--(no-healthcheck|oom-kill-disable|sig-proxy)|-[^=]*=.*|-[a-zA-Z][^-].*"
)
"""An option of `docker run` that takes no further word."""


@dataclass
class Wrapped:
    """A command, with what its wrappers do to the server's environment taken out of it."""

    words: list[str] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    unset: set[str] = field(default_factory=set)
    outside: list[str] = field(default_factory=list)
    """The words that lead to where the server runs, as those of `docker run` up to the image."""
    image: str = ""

    def around(self, program: Sequence[str]) -> list[str]:
        """Returns the words that run a program of ours where the server would run."""
        if self.image:
            *options, image = self.outside
            return [*options, "--entrypoint", program[0], image, *program[1:]]
        return [*self.outside, *program]


def words_of(given: Sequence[str]) -> list[str]:
    """A single word is a whole command in quotes."""
    words = operators = list(given)
    if len(given) == 1:
        line = given[0].replace("\\\r\n", "").replace("\\\n", "")
        lexer = shlex.shlex(line, posix=True, punctuation_chars=True)
        lexer.whitespace_split, lexer.commenters = True, ""
        try:
            words, operators = shlex.split(line), list(lexer)
        except ValueError:
            raise InputError("a quotation in the server's command is not closed") from None
    if operator := next(filter(_OPERATOR.fullmatch, operators), ""):
        raise InputError(
            f"{operator!r} in the server's command is for a shell, and no word of the server's",
            fix="give only the command that starts the server",
        )
    return words


def unwrap(given: Sequence[str], launcher_at: "re.Pattern[str]") -> Wrapped:
    """`launcher_at` matches the first word of a server's own command."""
    found, rest, may_assign = Wrapped(), words_of(given), True
    while rest and not launcher_at.fullmatch(name := PurePosixPath(rest[0]).name):
        word = rest.pop(0)
        if may_assign and _ASSIGNMENT.match(word):
            _assign(found, word)
            continue
        # To another program, such as `uv run --with a==1`, an assignment is only a word.
        may_assign = name in ("env", "exec", "sudo", *_SHELLS) or "sudo" in found.words
        if name == "env":
            _read_env(found, word, rest)
        elif name in _SHELLS and len(rest) == 2 and re.fullmatch(r"-\w*c", rest[0]):
            rest = words_of(rest[1:])
        elif name in _CONTAINERS and "run" in rest[:2]:
            _read_container(found, word, rest)
        elif name != "exec":
            found.words.append(word)
    if any(PurePosixPath(word).name in _ELSEWHERE for word in found.words):
        # An interpreter's own words, such as `python -m`, belong to the server.
        is_python = (re.match(r"python|uvx?$", PurePosixPath(word).name) for word in found.words)
        own = next((place for place, match in enumerate(is_python) if match), len(found.words))
        found.outside, found.words = found.outside + found.words[:own], found.words[own:]
    found.words += rest
    return found


def _assign(found: Wrapped, word: str) -> None:
    name, _, value = word.partition("=")
    found.variables[name] = value
    found.unset.discard(name)


def _read_env(found: Wrapped, program: str, rest: list[str]) -> None:
    while rest and rest[0].startswith("-"):
        option = rest.pop(0)
        if match := re.fullmatch(r"(?:-u|--unset=?)(.*)", option):
            name = match[1] or (rest.pop(0) if rest else "")
            found.variables.pop(name, None)
            # It would undo the variables that we put before the command.
            found.unset |= set() if name.startswith(SWITCH) else {name}
        elif option in ("-", "-i", "--ignore-environment"):
            found.variables.clear()
            found.outside += [program, option]
        elif option != "--":
            raise InputError(f"the option {option} of env is not understood; leave it out")


def _read_container(found: Wrapped, program: str, rest: list[str]) -> None:
    verb = rest.index("run") + 1
    found.outside += [*found.words, program, *rest[:verb]]
    del rest[:verb]
    host, found.variables, found.words, entry = found.variables, {}, [], list[str]()
    while rest and rest[0].startswith("-"):
        option = [rest.pop(0)]
        if rest and not _CONTAINER_SWITCH.fullmatch(option[0]):
            option.append(rest.pop(0))
        text = "=".join(option)
        if text.startswith("--entrypoint="):
            entry = text.partition("=")[2].split()
        elif (named := re.fullmatch(r"(?:-e=?|--env=)(\w+)(=.*)?", text, re.S)) and (
            named[2] or named[1] in host
        ):
            _assign(found, named[1] + (named[2] or f"={host[named[1]]}"))
        else:
            found.outside += option
    if rest:
        found.image = rest.pop(0)
        found.outside.append(found.image)
    rest[:0] = entry
