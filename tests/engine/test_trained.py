"""A trained model's answers and routing, with winners installed, against `transformers`."""

import csv
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from moe_autotune.engine.group import LayerGroup
from moe_autotune.monitor import reporter
from moe_autotune.policy.observed import band_of, step_sums
from moe_autotune.records import Routing
from moe_autotune.store.cache import Cache
from moe_autotune.store.file import update_cache
from tests.engine import trained
from tests.engine.engine import NAME, PLAIN_VARIABLES, driver
from tests.engine.forks import forked, run
from tests.engine.harness import ON, SAVED_S, start
from tests.samples import candidate, decision

PROMPT = "The capital of France is"
SENTENCE = "She opened the window, and the rain came in."
WINNER = candidate(n=256, k=256, warps=8, stages=2)
"""The interpreter runs wide tiles fastest."""
COUNTS = (1, 5, 11)
"""A decoding step, and the lengths of the two texts. Each winner costs an output check."""
USE = ON | {"MOE_AUTOTUNE_MODE": "use"}


@pytest.fixture(scope="module")
def two_layers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("granite") / "model"
    trained.write_first_layers(trained.download(), 2, folder)
    return folder


def leave_nans_in_new_memory():
    """A kernel that leaves part of its output unwritten then cannot pass by luck."""
    torch.use_deterministic_algorithms(True, warn_only=True)


def store_winners():
    """A race of these layers takes minutes for each count. The demo's test has one."""
    build = LayerGroup.__init__

    def with_winners(group, *arguments):
        build(group, *arguments)
        scope = {"environment": group.environment, "shape": group.shape, "winner": WINNER}
        counts = (tokens for tokens in COUNTS if tokens <= group.max_tokens)
        found = (decision(t, **scope, low=t, high=t, stock=group.stock(t)) for t in counts)
        update_cache(Path(os.environ["MOE_AUTOTUNE_CACHE"]), Cache(found))

    LayerGroup.__init__ = with_winners


def serve(model, folder, variables, prompts, steps, **options):
    def before():
        leave_nans_in_new_memory()
        if variables:
            store_winners()

    sizes = {"prompts": prompts, "steps": steps, "max_tokens": max(map(len, prompts))}
    started = start(model, folder, variables, before=before, **sizes, **options, **driver.TRAINED)
    if variables:
        started.assert_serves_its_winners()
    return started


def distance(ours, theirs):
    """The share of the probability that two lists of log-probabilities place differently."""
    return np.abs(np.exp(ours) - np.exp(theirs)).sum() / 2


def assert_answers_agree(model, folder, steps, from_stock=0.3):
    """Returns the answer. No log-probability may differ from stock's by `from_stock` or more."""
    reference = trained.Reference(model)
    prompt = reference.tokenizer.encode(PROMPT)
    tuned = serve(model, folder / "tuned", USE, [prompt], steps)
    stock = serve(model, folder / "stock", {}, [prompt], steps)
    assert WINNER.up not in set().union(*stock.launched().values())
    answer = []
    for ours, theirs in zip(tuned.logprobs, stock.logprobs, strict=True):
        true = reference.logprobs(prompt + answer)
        # Both engines compute in bfloat16, whose steps are 0.125 at the size of the larger logits.
        assert np.abs(np.subtract(ours, theirs)).max() < from_stock
        assert distance(ours, theirs) < 0.02
        assert np.abs(ours - true).max() < 0.75 and distance(ours, true) < 0.04
        answer.append(int(np.argmax(ours)))
    return reference.tokenizer.decode(answer)


@forked
def test_the_first_layers_answer_as_stock_and_transformers_do(two_layers, tmp_path):
    assert_answers_agree(two_layers, tmp_path, steps=3)


@pytest.mark.full
@pytest.mark.only("vllm")
@forked
def test_the_whole_model_answers_as_stock_and_transformers_do(tmp_path):
    # Rounding adds up over 24 layers, so the limit is four of bfloat16's steps.
    assert assert_answers_agree(trained.download(), tmp_path, steps=2, from_stock=0.5) == " Paris"


@forked
def test_the_sampled_routing_is_that_of_transformers(two_layers, tmp_path):
    reference = trained.Reference(two_layers)
    prompts = [reference.tokenizer.encode(text) for text in (PROMPT, SENTENCE)]
    reporter.MIN_STEPS = 1  # Each band is then saved at once, however long a step takes here.
    # Sampling begins and ends between two steps, so other prompts come first and last.
    other = reference.tokenizer.encode(" and")
    sampling = USE | {"MOE_AUTOTUNE_ROUTING": "1"}
    started = serve(two_layers, tmp_path, sampling, [other, *prompts, other], 1, linger_s=SAVED_S)
    sampled = {routing.band: routing.sums for routing in started.cache.read(Routing)}
    for prompt in prompts:
        first, middle = (step_sums(len(prompt), reference.loads(prompt, n)) for n in (0, 1))
        # Two experts may score so alike that rounding decides between them.
        assert sampled[band_of(len(prompt))] == pytest.approx(middle, abs=1)
        assert first != pytest.approx(middle, abs=1), "any layer's routing would have passed"


def test_the_demo_serves_a_checkpoint_from_a_folder(two_layers, tmp_path):
    command = [sys.executable, "-m", "moe_autotune", "demo", "--engine", NAME]
    command += ["--model", two_layers, "--prompt", "Paris, a", "--out", tmp_path]
    exit_code, output = run(command, PLAIN_VARIABLES)
    assert exit_code == 0, output
    first, second = output.split("3. Restarting")
    assert "tuned [32 experts" in first and "cached [32 experts" in second
    for text in (first, second):
        assert "1 of 1 buckets serve a winner" in text and "'Paris, a' -> " in text
    assert "are the same" in second
    with (tmp_path / "moe_perf.csv").open() as file:
        assert {row["hidden_size"] for row in csv.DictReader(file)} == {"1024"}
