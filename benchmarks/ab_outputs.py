"""How far rounding, and how far faults, move the gap by which `ab` judges a server's answers.

usage: ab_outputs.py [--draws 3]. It runs Granite 3.1 1B in `transformers` on a CPU, with the
experts' arithmetic changed in the decoding steps alone, as a decode kernel would change it. A
rounds the experts' inputs to fp8 in groups of 128, as stock does for fp8 blocks.
"""

import argparse
import functools
import random
from dataclasses import dataclass
from typing import Any

import torch

from moe_autotune.commands.ab import outputs
from moe_autotune.commands.ab.load import OPENINGS, random_text
from moe_autotune.commands.ab.streams import Answer
from moe_autotune.offline.plugin import TOP_TOKENS

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
ANSWER_TOKENS, RANDOM_CHARACTERS = 32, 200
GROUP, FP8_MAX = 128, 448


@dataclass(frozen=True)
class Kernel:
    """How the experts are computed."""

    fp8: bool = False
    jitter: float = 0
    """The relative noise in an expert's output, as from summing in another order."""
    swaps: bool = False
    skips_expert: int = -1
    skips_choice: int = -1
    scale: float = 1


STOCK = Kernel(fp8=True)
RIVALS = {
    "right: A, summing in another order": Kernel(fp8=True, jitter=1e-6),
    "right: 16-bit activations": Kernel(),
    "wrong: gate and up swapped": Kernel(swaps=True),
    "wrong: each token's first expert left out": Kernel(skips_choice=0),
    "wrong: the output doubled": Kernel(scale=2),
    "wrong: each token's last expert left out": Kernel(skips_choice=7),
    "wrong: one of the 32 experts left out": Kernel(skips_expert=5),
}


def rounded(values: torch.Tensor, kernel: Kernel) -> torch.Tensor:
    values = values.bfloat16().float()
    if not kernel.fp8:
        return values
    groups = values.reshape(len(values), -1, GROUP)
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_MAX
    return ((groups / scales).to(torch.float8_e4m3fn).float() * scales).flatten(-2)


def run_experts(
    layer: Any, kernel: Kernel, hidden: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor
) -> torch.Tensor:
    inputs, total = rounded(hidden, kernel), torch.zeros_like(hidden)
    for expert in set(ids.flatten().tolist()) - {kernel.skips_expert}:
        rows, choices = torch.where(ids == expert)
        gate, up = (inputs[rows] @ layer.gate_up_proj[expert].T).chunk(2, -1)
        gate, up = (up, gate) if kernel.swaps else (gate, up)
        output = rounded(torch.nn.functional.silu(gate) * up, kernel) @ layer.down_proj[expert].T
        shares = weights[rows, choices] * (choices != kernel.skips_choice) * kernel.scale
        total.index_add_(0, rows, output * shares[:, None])
    return (total * (1 + kernel.jitter * torch.randn_like(total))).bfloat16().float()


def use(model: Any, kernel: Kernel) -> None:
    for block in model.model.layers:
        experts = block.block_sparse_moe.experts
        experts.forward = functools.partial(run_experts, experts, kernel)


def answers(model: Any, prefilled: Any, mask: torch.Tensor, kernel: Kernel) -> list[Answer]:
    """Decodes greedily from the prefill, whose cache it leaves as it was."""
    use(model, kernel)
    found, step = [Answer() for _ in mask], prefilled
    for count in range(ANSWER_TOKENS):
        values, ids = step.logits[:, -1].log_softmax(-1).topk(TOP_TOKENS)
        for answer, row, tokens in zip(found, values.tolist(), ids.tolist(), strict=True):
            answer.tokens.append(str(tokens[0]))
            answer.logprobs.append(dict(zip(map(str, tokens), row, strict=True)))
        if count < ANSWER_TOKENS - 1:
            places, mask = (
                mask.sum(-1, keepdim=True),
                torch.nn.functional.pad(mask, (0, 1), value=1),
            )
            step = model(ids[:, :1], mask, places, step.past_key_values)
    step.past_key_values.crop(1 - ANSWER_TOKENS)
    return found


@torch.no_grad()
def main() -> None:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=3)
    draws = parser.parse_args().draws
    tokenizer = AutoTokenizer.from_pretrained(MODEL, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    gaps: dict[str, list[float]] = {name: [] for name in RIVALS}
    for seed in range(draws):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        prompts = [*OPENINGS, *(random_text(RANDOM_CHARACTERS, rng) for _ in OPENINGS)]
        batch = tokenizer(prompts, return_tensors="pt", padding=True)
        mask = batch["attention_mask"]
        use(model, Kernel(fp8=True, jitter=1e-6))
        prefilled = model(batch["input_ids"], mask, (mask.cumsum(-1) - 1).clamp(min=0))
        of_a = answers(model, prefilled, mask, STOCK)
        for name, kernel in RIVALS.items():
            gaps[name].append(outputs.gap(of_a, answers(model, prefilled, mask, kernel)))
        print(f"After {seed + 1} draws of prompts, with a least limit of {outputs.LEAST_LIMIT}:")
        for name, found in gaps.items():
            print(f"  {name:<44} {min(found):5.2f} to {max(found):5.2f}", flush=True)


if __name__ == "__main__":
    main()
