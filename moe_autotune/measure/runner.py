"""Runs candidates on live layers, so that a bad one costs only itself."""

import contextlib
import functools
import itertools
import math
import secrets
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import torch

from moe_autotune import log
from moe_autotune.deadline import Deadline
from moe_autotune.engine.group import LayerGroup
from moe_autotune.engine.own_group import as_own
from moe_autotune.errors import (
    AutotuneError,
    CacheError,
    CandidateFaultError,
    DeviceLostError,
    UnsupportedError,
    describe,
)
from moe_autotune.families import label
from moe_autotune.measure.builder import Builder, Priority, Variants
from moe_autotune.measure.check import Match, compare_outputs
from moe_autotune.measure.inputs import Inputs
from moe_autotune.measure.own_check import compare_own
from moe_autotune.measure.pool import CompilerPool
from moe_autotune.measure.routing import RACE_ROUTING
from moe_autotune.measure.timers import make_timer
from moe_autotune.policy.observed import Observed
from moe_autotune.policy.served import Rules
from moe_autotune.records import UNTUNED, Candidate, Record, Rejection, group_name
from moe_autotune.search.bench import State
from moe_autotune.store.deaths import Ending
from moe_autotune.store.journal import Journal

T = TypeVar("T")

_CHECK_LAYERS = 3
"""A comparison tries up to this many layers, as made-up inputs may overflow one of them."""
_LEAST_FAILED_BUILD_S = 2.0
"""A call that launches no GEMM takes milliseconds, unless the engine builds something for it."""
_UNCHECKABLE = (
    "no candidate can be checked, because stock's own output vanishes or overflows; "
    "load real weights, not dummy ones"
)


class Runner:
    """The only way in which a candidate is launched on a layer group.

    A candidate is built and vetted first. Its first launch is recorded in the crash journal.
    """

    def __init__(
        self,
        group: LayerGroup,
        pool: CompilerPool,
        journal: Journal | None,
        save: Callable[[list[Record]], None],
        barred: Collection[Candidate] = (),
    ) -> None:
        self.group, self.pool = group, pool
        self.inputs, self.observed = Inputs(group), Observed(group.shape)
        self.timer = make_timer(group.device, interpreted=group.environment.interpreted)
        self.builder = Builder(group.kernels, group.limits, pool)
        self.rules = Rules(group.stock, group.family, set(barred), group.fits)
        self.failure = ""
        """Why the engine cannot run this layer at all. Once it is set, nothing more is run."""
        self._journal, self._save = journal, save
        # With a fixed seed, inputs on which a correct winner differs would bar it at every start.
        self._check_inputs = Inputs(group, seed=secrets.randbits(32))
        self._variants: dict[tuple[Candidate, int], Variants] = {}

    def use_once(self, tokens: int) -> None:
        """Have the engine build what it builds when it first runs stock at this token count.

        A Triton GEMM is left to the compiler processes. Marlin's is among the engine's builds.
        """
        stock = self.group.stock(tokens)
        if stock.family == UNTUNED:
            self.prepare(stock, tokens, Priority.SERVING)
            self.attempt(stock, tokens, functools.partial(self._run_blank, stock, tokens))
        elif self.group.kernels:
            self._find_variants(stock, tokens)
        elif not self.failure:
            self._contain(stock, tokens, functools.partial(self._run_blank, stock, tokens))
            # A fault must show here, or else the next candidate would be blamed for it.
            self.timer.synchronize()

    def scratch_bytes(self, tokens: int) -> int:
        """Returns the memory that stock takes for a moment at this count, or 0 if it cannot run."""
        stock, module = self.group.stock(tokens), torch.get_device_module(self.group.device)
        self.use_once(tokens)
        taken = [0]

        def measure() -> None:
            blank = self.inputs.blank(tokens)
            module.reset_peak_memory_stats()
            # The output is still held when the memory is read, so it does not count as scratch.
            output = self.group.run(stock, 0, *blank)
            taken.append(module.max_memory_allocated() - module.memory_allocated())
            del output

        if stock.family == UNTUNED:
            self.attempt(stock, tokens, measure)
        elif not self.failure:
            self._contain(stock, tokens, functools.partial(self.builder.variants, measure))
        return taken[-1]

    def prepare(self, candidate: Candidate, tokens: int, priority: Priority) -> Variants | None:
        """Start building what a call at `tokens` needs. Returns None if it cannot be made."""
        variants = self._find_variants(candidate, tokens)
        if variants is not None:
            self.builder.request(variants, priority)
        return variants

    def state(self, candidate: Candidate, tokens: int) -> State:
        variants = self._variants.get((candidate, tokens))
        if variants is None or self.failure or not self.rules.may_run(candidate, tokens):
            return State.REJECTED
        if flaw := self.builder.flaw(variants, is_stock=self.rules.is_stock(candidate, tokens)):
            self._reject(candidate, tokens, flaw.reason, lasting=flaw.lasting, routine=flaw.lasting)
            return State.REJECTED
        return State.READY if self.builder.is_built(variants) else State.COMPILING

    def attempt(
        self, candidate: Candidate, tokens: int, work: Callable[[], T], *, first: bool = True
    ) -> T | None:
        """Do `work`, which launches the candidate. Returns None if that is not ready or fails.

        Only the `first` launch of a candidate on given inputs is recorded in the crash journal.
        """
        if self.state(candidate, tokens) is not State.READY:
            return None

        def launch() -> T:
            self.builder.load(self._variants[candidate, tokens])
            result = work()
            self.timer.synchronize()
            return result

        journal = None if self.rules.is_stock(candidate, tokens) else self._journal
        try:
            with journal.on_record(candidate) if journal and first else contextlib.nullcontext():
                return self._contain(candidate, tokens, launch)
        except DeviceLostError as error:
            if journal:
                with contextlib.suppress(CacheError):
                    journal.record_failure(candidate, Ending.DEVICE_FAULT)
            running = f"{label(candidate)} at {tokens} tokens"
            kind = CandidateFaultError if journal else DeviceLostError
            raise kind(f"{error}, while running {running}") from error

    def check(self, candidate: Candidate, tokens: int, real_tokens: int) -> bool:
        """Whether the candidate's output matches stock's. Both must have been built.

        One difference bars the candidate for this start. Rounding alone can cause one, so the
        rejection is saved only if the next layer shows a difference too, on fresh inputs.
        """
        # Each token count begins at another layer.
        layers, is_ours = itertools.count(tokens), self.group.environment.is_ours
        match = self._first_conclusive(candidate, layers, tokens, real_tokens)
        if match is Match.UNKNOWN:
            if not is_ours:
                raise UnsupportedError(_UNCHECKABLE)
            self._fail(_UNCHECKABLE)
        if match is Match.DIFFERENT:
            if self._first_conclusive(candidate, layers, tokens, real_tokens) is Match.DIFFERENT:
                self._reject(candidate, tokens, "its output differs from stock's", lasting=True)
                if is_ours:  # The cause is hardly the config, and more likely a misread layer.
                    self._fail(f"the output of {label(candidate)} is wrong at {tokens} tokens")
            else:
                reason = "its output differed from stock's once; the next start will try it again"
                self._reject(candidate, tokens, reason, lasting=False)
        return match is Match.SAME

    def _first_conclusive(
        self, candidate: Candidate, layers: Iterator[int], tokens: int, real_tokens: int
    ) -> Match | None:
        """Compare on the next of `layers` that proves anything. Returns None if a launch fails."""
        count = self.group.num_layers
        for layer in itertools.islice(layers, min(count, _CHECK_LAYERS)):
            match = self._compare(candidate, layer % count, tokens, real_tokens)
            if match is not Match.UNKNOWN:
                return match
        return Match.UNKNOWN

    def _compare(
        self, candidate: Candidate, layer: int, tokens: int, real_tokens: int
    ) -> Match | None:
        stock, own = self.group.stock(tokens), as_own(self.group)
        if own and candidate != stock:
            return compare_own(own, self._check_inputs, self.attempt, candidate, layer, tokens)

        @functools.cache
        def inputs() -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
            hidden = self._check_inputs.hidden(tokens)
            return hidden, *self._check_inputs.routing(hidden, RACE_ROUTING, real_tokens)

        def output(of: Candidate) -> torch.Tensor:
            return self.group.run(of, layer, *inputs())[:real_tokens].clone()

        # The candidate goes first, on fresh inputs: one that skips tiles would otherwise inherit
        # the right values from the scratch buffers that stock has just filled.
        ours = self.attempt(candidate, tokens, lambda: output(candidate))
        if ours is None:
            return None
        weights = self.group.shape.quantization
        return self.attempt(stock, tokens, lambda: compare_outputs(ours, output(stock), weights))

    def close(self, serving: Iterable[str]) -> None:
        """Free all scratch memory, and every kernel that is not among the `serving` variants."""
        self.timer.close()
        self.builder.unload_all_but(set(serving))

    def _find_variants(self, candidate: Candidate, tokens: int) -> Variants | None:
        if self.failure or not self.rules.may_run(candidate, tokens):
            return None
        if candidate.family == UNTUNED:  # We compile nothing for it, and it runs only on record.
            return self._variants.setdefault((candidate, tokens), Variants())
        if (candidate, tokens) not in self._variants:
            call = functools.partial(self._run_blank, candidate, tokens)
            find = functools.partial(self.builder.variants, call)
            variants = self._contain(candidate, tokens, find, quick_s=_LEAST_FAILED_BUILD_S)
            if variants is None:
                return None
            self._variants[candidate, tokens] = variants
        return self._variants[candidate, tokens]

    def _run_blank(self, candidate: Candidate, tokens: int) -> None:
        self.group.run(candidate, 0, *self.inputs.blank(tokens))

    def _contain(
        self, candidate: Candidate, tokens: int, work: Callable[[], T], quick_s: float = math.inf
    ) -> T | None:
        """Do `work`, and return None if it fails. Most failures reject only the candidate.

        A failure of stock, or one that took over `quick_s`, is taken for a failed build. The engine
        would repeat that build at every call, so no further call is made.
        """
        slow = Deadline.after(quick_s)
        try:
            return work()
        except AutotuneError:
            raise
        except torch.OutOfMemoryError:
            log.warn_once(
                f"out of memory at {tokens} tokens, so some candidates are left out there"
            )
        except Exception as error:  # noqa: BLE001 - a kernel can fail in any way
            self.timer.synchronize()  # This raises if the device itself has faulted.
            if self.rules.is_stock(candidate, tokens) or slow.passed:
                self._fail(f"the engine could not build or run the layer ({describe(error)})")
            else:
                self._reject(candidate, tokens, f"it raised {describe(error)}", lasting=False)
        return None

    def _fail(self, reason: str) -> None:
        self.failure, name = reason, group_name(self.group.environment, self.group.shape)
        log.warn_once(f"not tuned any further [{name}]: {reason}")

    def _reject(
        self,
        candidate: Candidate,
        tokens: int,
        reason: str,
        *,
        lasting: bool,
        routine: bool = False,
    ) -> None:
        if self.rules.is_stock(candidate, tokens):
            log.warn_once(f"cannot run the stock config by itself: {reason}")
        elif candidate.family == UNTUNED and self.group.environment.is_ours:
            self._fail(f"the backend does not run by itself: {reason}")
        elif self.group.why_untuned:
            self.rules.barred.add(candidate)
            log.warn_once(f"cannot measure {self.group.kernel_source} by itself: {reason}")
        elif candidate not in self.rules.barred:
            self.rules.barred.add(candidate)
            log.debug(f"rejected {label(candidate)}: {reason}")
            if not routine:
                log.warn_once(f"rejected a candidate because {reason}")
            if lasting:
                scope = self.group.environment, self.group.shape
                self._save([Rejection(*scope, candidate, reason, time.time())])
