"""What other tools' files say about a layer."""

from typing import NamedTuple


class Sizes(NamedTuple):
    """A layer's sizes as one rank holds them. A size that is not known is 0."""

    num_experts: int = 0
    hidden_size: int = 0
    sharded_intermediate: int = 0
    topk: int = 0

    def __str__(self) -> str:
        forms = ("{} experts", "hidden {}", "intermediate {} per rank", "top-{}")
        return ", ".join(form.format(size) for form, size in zip(forms, self, strict=True) if size)
