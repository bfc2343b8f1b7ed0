"""What other tools' files say about a layer."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """As one rank holds them. 0 is not known."""

    num_experts: int = 0
    hidden_size: int = 0
    sharded_intermediate: int = 0
    topk: int = 0

    def __str__(self) -> str:
        forms = ("{} experts", "hidden {}", "intermediate {} per rank", "top-{}")
        return ", ".join(form.format(size) for form, size in zip(forms, self, strict=True) if size)
