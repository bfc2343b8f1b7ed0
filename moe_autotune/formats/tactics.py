"""The tactic caches of FlashInfer and TensorRT-LLM. They are parsed, and never executed."""

import ast
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Any

from moe_autotune.errors import InputError
from moe_autotune.formats.sizes import Sizes
from moe_autotune.formats.text import check_nesting, place_of, quoted, unique

ASSIGNMENT = re.compile(r"^[ \t]*best_configs\s*=\s*(?=\{)", re.MULTILINE | re.IGNORECASE)
_NOT_A_LITERAL = (SyntaxError, ValueError, TypeError, RecursionError, MemoryError)
_CUTLASS_OP = re.compile(r"trtllm::fused_moe::gemm")
_CUTE_DSL_OP = re.compile(r"CuteDsl(FusedMoE::run_moe|MoEWrapper::run)")
_ROUTED_OP = re.compile(r"flashinfer::(trtllm|prims_ts)_\w+_moe(_partitioned)?$")
_OP_OF_KEY = re.compile(r"""\s*\(\s*['"]([^'"]+)['"]\s*,(.*)""", re.DOTALL)
_OBJECT = re.compile(r"<[\w.]+[: ][^<>]*>")
"""How Python prints a value that has no literal, such as `<ActivationType.Swiglu: 3>`."""

Shapes = tuple[tuple[int, ...], ...]


class Dialect(StrEnum):
    """The file formats in which tactic caches come."""

    LEGACY = "legacy FlashInfer"
    FLASHINFER = "FlashInfer JSON"
    TRTLLM = "TensorRT-LLM JSON"


@dataclass(frozen=True)
class Tactic:
    """One entry of a tactic cache: the kernel that was chosen for an op at some input shapes."""

    op: str
    runner: str
    shapes: Shapes
    tactic: str
    variant: str = ""
    """The rest of the entry's key: FlashInfer's extras, or TensorRT-LLM's id of the runner."""
    section: str = ""
    latency_ms: float | None = None

    def decoded(self) -> tuple[int, Sizes] | None:
        """Returns the token count and the layer's sizes, or None unless this is a known MoE op."""
        shapes, ranks = self.shapes, [len(shape) for shape in self.shapes]
        if _CUTLASS_OP.match(self.op) and ranks[:2] + ranks[3:4] == [2, 3, 3]:
            # The inputs are x, w1, its bias and w2.
            tokens, sizes = shapes[0][0], _sizes_of_weights(shapes[1], shapes[3])
        elif _CUTE_DSL_OP.match(self.op):
            # The inputs begin with x. Scales lie between the top-k ids, w1 and w2 where they exist.
            op = self.op.lower()
            places = (1, 3, 4) if "_sm90" in op else (1, 3, 6) if "w4a16" in op else (2, 4, 8)
            if [ranks[at] for at in places if at < len(ranks)] != [2, 3, 3]:
                return None
            (tokens, topk), w1, w2 = (shapes[at] for at in places)
            sizes = _sizes_of_weights(w1, w2)._replace(topk=topk)
        elif _ROUTED_OP.match(self.op) and ranks[:1] == [2]:
            # The inputs are the output buffer, then the router's logits and its top-k ids, either
            # of which may be absent.
            widths = [s[1] if len(s) == 2 else 0 for s in (*shapes[1:3], (), ())]
            hidden = shapes[0][1] or self._hidden_of_input()
            tokens, sizes = shapes[0][0], Sizes(widths[0], hidden, 0, widths[1])
        else:
            return None
        # A size of -1 stands for any size, which for us is 0.
        sizes = Sizes(*(max(0, size) for size in sizes))
        return (tokens, sizes) if tokens > 0 and any(sizes) else None

    def _hidden_of_input(self) -> int:
        """Returns the hidden size of an op that does not finalize, whose output has no width.

        The fifth input is the hidden states, and the sixth their scales. Only packed fp4, two to a
        byte, has a scale for every 8 bytes.
        """
        states, scales = (*self.shapes[4:6], (), ())[:2]
        if len(states) != 2:
            return 0
        is_packed = "fp4" in self.op and len(scales) == 2 and states[1] == 8 * scales[1]
        return states[1] * (2 if is_packed else 1)


def _sizes_of_weights(w1: tuple[int, ...], w2: tuple[int, ...]) -> Sizes:
    """Both weights pack their last size alike, and w2's rows are not packed."""
    (_, _, packed_hidden), (experts, hidden, packed_inter) = w1, w2
    whole = min(packed_hidden, packed_inter, hidden) > 0 and hidden % packed_hidden == 0
    return Sizes(experts, hidden, packed_inter * hidden // packed_hidden if whole else 0)


@dataclass(frozen=True)
class TacticCache:
    """The contents of a tactic cache file."""

    dialect: Dialect
    tactics: list[Tactic]
    metadata: dict[str, Any]
    content: dict[str, Any]
    """The whole file, so that writing it again loses nothing."""

    def to_bytes(self) -> bytes:
        if self.dialect is not Dialect.LEGACY:
            return f"{json.dumps(self.content, indent=2)}\n".encode()
        entries = (
            f"    {key!r}: (\n        {runner!r},\n        {tactic!r},\n    ),\n"
            for key, (runner, tactic) in self.content.items()
        )
        return f"best_configs = {{\n{''.join(entries)}}}\n".encode()


def json_dialect(content: dict[str, Any]) -> Dialect | None:
    if "_metadata" in content or any(key.lstrip().startswith("(") for key in content):
        return Dialect.FLASHINFER
    sections = any(re.fullmatch(r"shared|rank_\d+", key) for key in content)
    return Dialect.TRTLLM if sections else None


def read_json(path: Path, text: str, content: dict[str, Any], dialect: Dialect) -> TacticCache:
    metadata = content.get("metadata" if dialect is Dialect.TRTLLM else "_metadata")
    tactics = list(_tactics(path, text, content, dialect))
    return TacticCache(dialect, tactics, metadata if isinstance(metadata, dict) else {}, content)


def read_legacy(path: Path, text: str, assignment: re.Match[str]) -> TacticCache:
    """Parse the dict that is assigned to `best_configs`. Any text above it is taken for a title."""
    check_nesting(path, text)
    # The source is padded with empty lines, so that an error has its line number in the file.
    source = "\n" * text.count("\n", 0, assignment.end()) + text[assignment.end() :].rstrip()
    try:
        tree = ast.parse(source, mode="eval").body
    except _NOT_A_LITERAL as error:
        where = f", line {error.lineno}" if isinstance(error, SyntaxError) and error.lineno else ""
        raise InputError(f"{path}{where}: best_configs is not one plain dict to the end") from None
    if not isinstance(tree, ast.Dict):
        raise InputError(f"{path}, line {tree.lineno}: best_configs is not a plain dict")
    pairs = []
    for key, value in zip(tree.keys, tree.values, strict=True):
        try:
            pairs.append((str(ast.literal_eval(key or "")), ast.literal_eval(value)))
        except _NOT_A_LITERAL:
            where = f"{path}, line {value.lineno}, column {value.col_offset + 1}"
            raise InputError(f"{where}: this entry is code, which is never run") from None
    content = unique(path, pairs)
    tactics = list(_tactics(path, text, content, Dialect.LEGACY))
    return TacticCache(Dialect.LEGACY, tactics, {}, content)


def tokens_of(key: str) -> int:
    """Returns the rows of the first input in a key of FlashInfer's, or 0 if it names none."""
    try:
        return _parse_key(key, Dialect.FLASHINFER)[2][0][0]
    except (InputError, IndexError):
        return 0


def _tactics(path: Path, text: str, content: dict[str, Any], dialect: Dialect) -> Iterator[Tactic]:
    sections = {"": {key: value for key, value in content.items() if not key.startswith("_")}}
    if dialect is Dialect.TRTLLM:
        sections = {name: entries for name, entries in content.items() if name != "metadata"}
    for section, entries in sections.items():
        if not isinstance(entries, dict):
            raise InputError(f"{place_of(path, text, section)}: a section must hold entries")
        for key, value in entries.items():
            try:
                yield _tactic(dialect, section, key, value)
            except InputError as error:
                if not (other := _of_another_op(section, key, value)):
                    raise InputError(f"{place_of(path, text, key)}: {error}") from None
                yield other


def _of_another_op(section: str, key: str, value: Any) -> Tactic | None:
    """Returns an entry that we do not need, whatever its form, or None for any other.

    FlashInfer stores such things as the results of its tuning protocols beside the tactics.
    """
    op = _OP_OF_KEY.match(key)
    if not op or any(known.match(op[1]) for known in (_CUTLASS_OP, _CUTE_DSL_OP, _ROUTED_OP)):
        return None
    return Tactic(op[1], "", (), _plain(value), op[2].strip().removesuffix(")"), section)


def _tactic(dialect: Dialect, section: str, key: str, value: Any) -> Tactic:
    op, runner, shapes, variant = _parse_key(key, dialect)
    match dialect, value:
        case Dialect.TRTLLM, {"tactic": tactic}:
            time = value.get("min_time")
            latency_ms = time if type(time) in (int, float) and 0 < time < 1e9 else None
            return Tactic(op, runner, shapes, _plain(tactic), variant, section, latency_ms)
        case (Dialect.FLASHINFER, [_, tactic, *_]) | (Dialect.LEGACY, [int(), tactic]):
            return Tactic(op, runner, shapes, _plain(tactic), variant)
    raise InputError(f"{quoted(value)} is not a runner and a tactic")


def _parse_key(key: str, dialect: Dialect) -> tuple[str, str, Shapes, str]:
    try:
        tree = _expression(key.strip())
        parts = list(tree.elts) if isinstance(tree, ast.Tuple) else []
        at = 3 if dialect is Dialect.TRTLLM else 2
        op, runner, shapes = (ast.literal_eval(parts[i]) for i in (0, 1, at))
        shapes = tuple(tuple(shape) for shape in shapes)
        # The extras hold such things as torch.bfloat16, which are no literals, so they stay text.
        variant = ", ".join(ast.unparse(part) for part in parts[2:at] + parts[at + 1 :])
        if all(type(size) is int and size < 2**37 for shape in shapes for size in shape):
            return str(op), str(runner), shapes, variant
    except (*_NOT_A_LITERAL, IndexError):
        pass
    raise InputError(f"{quoted(key)} does not name an op, a runner and shapes")


def _expression(key: str) -> ast.expr:
    try:
        return ast.parse(key, mode="eval").body
    except SyntaxError:
        return ast.parse(_OBJECT.sub(lambda found: repr(found[0]), key), mode="eval").body


def _plain(tactic: Any) -> str:
    """Returns one spelling for a tactic, which the dialects write as a tuple, a list or text."""
    return str(tactic).replace("(", "[").replace(")", "]").replace(",]", "]")
