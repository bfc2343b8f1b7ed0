"""What sampling the routing adds to a decode step, and that it sees a replayed graph's ids."""

import statistics
import time

import torch

import gpu_layers
from moe_autotune.measure.timers import GraphTimer
from moe_autotune.monitor.sampler import RoutingSampler
from tests import ENGINE_NAME

TOKENS, STEPS = 16, 200
MOST_MS = 0.025
"""Half a percent of a decode step of 5 ms."""


def test_the_sampler_costs_under_half_a_percent_of_a_step(end_of_rehearsal):
    group = gpu_layers.build(ENGINE_NAME, gpu_layers.SHAPES["qwen3-30b-a3b"], 8192)
    timer, stock = GraphTimer(), group.stock(TOKENS)
    with gpu_layers.as_served(group):
        hidden = torch.randn(TOKENS, 2048, dtype=torch.bfloat16, device="cuda")
        weights, ids = group.select(hidden, torch.randn(TOKENS, 128, device="cuda"))

        def step():
            group.run(stock, 0, hidden, weights, ids)

        step()
        plain = timer.prepare(step)
        sampler = RoutingSampler(group.layers[0], group.max_tokens)
        step()
        sampled, on_device, on_host = timer.prepare(step), [], []
        for _ in range(STEPS):
            on_device.append(sampled() - plain())
            began = time.perf_counter()
            sampler.between_steps(TOKENS)
            on_host.append(1000 * (time.perf_counter() - began))
    end_of_rehearsal()
    sampler.add_up()
    ((steps, tokens, active, *_),) = sampler.sums.values()
    assert steps > 0 and (tokens, active) == (steps * TOKENS, steps * len(ids.unique()))
    cost_ms = statistics.median(on_device) + statistics.fmean(on_host)
    print(f"the routing sampler costs {1000 * cost_ms:.1f} microseconds a step")
    assert cost_ms < MOST_MS
