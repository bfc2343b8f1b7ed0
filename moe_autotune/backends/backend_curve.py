"""Measures a model's MoE layer on one backend: its times, its memory and its outputs."""

import contextlib
import functools
import os
import statistics
from collections.abc import Iterator, Sequence

import torch

from moe_autotune.engine.group import LayerGroup
from moe_autotune.measure.check import Match, compare_outputs
from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.measure.timers import make_timer
from moe_autotune.offline.first_rank import Contestant
from moe_autotune.policy.buckets import token_ladder
from moe_autotune.policy.observed import OBSERVED, Observed

MIB = 1 << 20
_DRAWS, _REPLAYS = 4, 9
_CHECKED_TOKENS = (1, 16, 512)
_LEAST_LARGEST_BATCH = 2048
"""Few servers have a smaller largest batch, so below it memory is measured only at one token."""
_UNCHOSEN_LOGIT = -6.0


def time_layer(
    group: LayerGroup, contestant: Contestant, counts: Sequence[int], observed: Observed
) -> Iterator[int]:
    """Yields nanoseconds for each token count. The layers take turns, so that L2 stays cold."""
    interpreted = group.environment.interpreted
    draws, replays = (1, 1) if interpreted else (_DRAWS, _REPLAYS)
    timer = make_timer(group.device, interpreted=interpreted)
    for tokens in counts:
        # The token count is the seed, so that every backend gets the same inputs.
        inputs = Inputs(group, tokens, observed)
        routing = OBSERVED if observed.at(tokens) else RACE_ROUTING
        logits = [_without_ties(inputs.logits(tokens, routing), draw) for draw in range(draws)]
        work = functools.partial(_run_in_turn, contestant, inputs.hidden(tokens), logits)
        work()
        stopwatch = timer.prepare(work)
        yield max(1, round(statistics.median(stopwatch() for _ in range(replays)) / draws * 1e6))
        del stopwatch
    timer.close()


def outputs_of(group: LayerGroup, contestant: Contestant) -> list[torch.Tensor]:
    """Returns the first layer's outputs at a few token counts, on inputs that never change.

    They are the backend's own. Our kernels would hide its faults where they stand in front of it.
    """
    outputs = []
    for tokens in sorted({min(tokens, group.largest_batch) for tokens in _CHECKED_TOKENS}):
        hidden, logits = Inputs(group, tokens).hidden(tokens), _unambiguous_logits(group, tokens)
        with contextlib.ExitStack() as bare:
            for layer in group.layers:
                bare.enter_context(layer.front.serving({}))
            outputs.append(contestant.layers[0](hidden, logits).to("cpu", copy=True))
    return outputs


def why_wrong(ours: Sequence[torch.Tensor], default: Sequence[torch.Tensor], weights: str) -> str:
    pairs = zip(ours, default, strict=True)
    matches = {compare_outputs(*pair, weights, two_backends=True) for pair in pairs}
    if Match.DIFFERENT in matches:
        return "its output differs from the default's"
    if Match.UNKNOWN in matches:
        return "its output cannot be checked, because the default's vanishes or overflows"
    return ""


def memory_bytes(group: LayerGroup, contestant: Contestant) -> dict[int, int]:
    """Returns the weights of all the model's MoE layers plus the workspace, by largest batch.

    An engine keeps a workspace that it has grown. So the batches rise, and this must be called
    before anything else has run.
    """
    layer, largest = _bytes_of(contestant.modules[0]), group.largest_batch
    counts = {tokens for tokens in token_ladder(largest) if tokens >= _LEAST_LARGEST_BATCH}
    return {
        tokens: layer * contestant.layer_count
        + max(0, _peak_bytes(group, contestant, tokens) - layer * group.num_layers)
        for tokens in sorted({1, *counts, largest})
    }


def device_mib(device: torch.device) -> float:
    if device.type == "cpu":
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / MIB
    return float(torch.get_device_module(device).get_device_properties(device).total_memory / MIB)


def _peak_bytes(group: LayerGroup, contestant: Contestant, tokens: int) -> int:
    if group.device.type == "cpu":
        return 0
    hidden, logits = Inputs(group).hidden(tokens), _unambiguous_logits(group, tokens)
    module = torch.get_device_module(group.device)
    module.reset_peak_memory_stats()
    contestant.layers[0](hidden, logits)
    return int(module.max_memory_allocated())


def _run_in_turn(
    contestant: Contestant, hidden: torch.Tensor, logits: Sequence[torch.Tensor]
) -> None:
    for turn, each in enumerate(logits):
        contestant.layers[turn % len(contestant.layers)](hidden, each)


def _without_ties(logits: torch.Tensor, seed: int) -> torch.Tensor:
    """Add noise, so that a router which refuses a drawn expert picks a random one instead."""
    noise = torch.rand(logits.shape, generator=torch.Generator().manual_seed(seed))
    return logits + noise.to(logits.device)


def _unambiguous_logits(group: LayerGroup, tokens: int) -> torch.Tensor:
    """Returns logits on which routers agree, however they round, break ties or group the experts.

    Each token prefers a run of neighbouring experts, which begins at one of this rank's.
    """
    shape, generator = group.shape, torch.Generator().manual_seed(tokens)
    starts = torch.tensor(list(group.local_expert_ids)[:: shape.topk])
    first = starts[torch.randint(len(starts), (tokens, 1), generator=generator)]
    ids = (first + torch.arange(shape.topk)) % shape.num_experts
    logits = torch.full((tokens, shape.num_experts), _UNCHOSEN_LOGIT)
    preferences = 1 + torch.rand(ids.shape, generator=generator)
    return logits.scatter_(1, ids, preferences).to(group.device)


def _bytes_of(module: torch.nn.Module) -> int:
    held = (*module.parameters(), *module.buffers(), *vars(module).values())
    storages = [t.untyped_storage() for t in held if isinstance(t, torch.Tensor) and not t.is_meta]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())
