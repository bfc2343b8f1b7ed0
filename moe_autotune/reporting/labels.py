"""Labels that are short, and yet differ wherever the things that they name do."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

from moe_autotune.engine.description import known_engines
from moe_autotune.records import Environment, LayerShape
from moe_autotune.reporting.models import sizes_of, sizes_text

Thing = TypeVar("Thing", bound=Hashable)

_LAST_DAY = datetime(9999, 1, 1, tzinfo=UTC).timestamp()


def distinct_labels(parts: Mapping[Thing, Sequence[str]]) -> dict[Thing, str]:
    """Labels each thing with its first part, and with the later ones that tell it from its twins.

    A later part may be empty or missing, and then adds nothing to that thing's label.
    """
    labels = {thing: each[0] for thing, each in parts.items()}
    for column in itertools.islice(itertools.zip_longest(*parts.values()), 1, None):
        twins: dict[str, dict[Thing, str]] = defaultdict(dict)
        for thing, part in zip(parts, column, strict=True):
            twins[labels[thing]][thing] = part or ""
        for label, details in twins.items():
            if len(set(details.values())) > 1:
                labels |= {thing: f"{label}, {part}" for thing, part in details.items() if part}
    return labels


def file_labels(paths: Collection[Path]) -> dict[Path, str]:
    """A report is passed around, so it names only the folders that tell two files apart."""

    def label(path: Path) -> str:
        for count in range(1, len(path.parts)):
            if sum(other.parts[-count:] == path.parts[-count:] for other in paths) == 1:
                return str(Path(*path.parts[-count:]))
        return str(path)

    return {path: label(path) for path in paths}


def full_label(parts: Iterable[str]) -> str:
    """Returns the label with every part, which does not depend on what else a report holds."""
    return ", ".join(filter(None, parts))


def environment_parts(environment: Environment) -> tuple[str, ...]:
    engine = known_engines().get(environment.engine)
    name = engine.title if engine else environment.engine
    text = f"{name} {environment.engine_version} on {environment.device}"
    return text, *environment_details(environment)


def kernel_text(environment: Environment) -> str:
    return f"kernel {environment.kernel_hash.partition('+')[0]}"


def layout_text(shape: LayerShape) -> str:
    return f"TP{shape.tp_size} EP{shape.ep_size}"


def environment_details(environment: Environment) -> tuple[str, ...]:
    """Returns what an environment has besides its engine, the engine's version and its device."""
    return (
        f"Triton {environment.triton_version}",
        " ".join(environment.switches),
        kernel_text(environment),
    )


def layer_parts(shape: LayerShape) -> tuple[str, ...]:
    """Returns the parts for `distinct_labels` that tell the layers of one model apart."""
    return (
        f"{shape.quantization or shape.dtype}, {layout_text(shape)}",
        sizes_text(sizes_of(shape)),
        *shape_details(shape),
    )


def shape_details(shape: LayerShape) -> tuple[str, ...]:
    """Returns the fields of a shape that a latency row has no column for."""
    return (
        shape.quant_detail,
        f"{shape.fused_shared} fused shared experts" if shape.fused_shared else "",
        f"scales per {shape.quant_block}" if shape.quant_block else "",
        f"{shape.dtype} activations",
        shape.activation,
        "" if shape.gated else "no gate",
        "with bias" if shape.bias else "",
    )


def date_text(at: float) -> str:
    """Returns the day in UTC. A time that no calendar has, from a wrong clock, gives no date."""
    return datetime.fromtimestamp(at, UTC).date().isoformat() if 0 < at < _LAST_DAY else ""
