"""Our own kernels on the engine's real layers: their weights, activations, reloads and faults."""

import importlib
import logging

import pytest
import torch

from moe_autotune.engine.own_group import with_own_groups
from moe_autotune.kernels import decode, grouped
from moe_autotune.kernels.experts import Layout
from moe_autotune.records import Decision, Rejection
from moe_autotune.server import Server
from moe_autotune.settings import Settings
from moe_autotune.store.file import read_cache
from moe_autotune.warmup.ranks import Ranks
from moe_autotune.warmup.start import warm_up
from tests.engine import watch
from tests.engine.checkpoints import CONFIGS
from tests.engine.engine import NAME, plugin_module
from tests.engine.forks import forked

layers = importlib.import_module(f"tests.engine.layers_{NAME}")
VLLM_ONLY, SGLANG_ONLY = pytest.mark.only("vllm"), pytest.mark.only("sglang")
DECODE_TOKENS, GROUPED_TOKENS = 2, 8
CLAMPED = {"swiglu_limit": 3.0} if NAME == "vllm" else {"gemm1_clamp_limit": 3.0}
GPT_OSS = {
    "vllm": {"activation": "swigluoai", "has_bias": True},
    "sglang": {"gemm1_alpha": 1.702, "gemm1_clamp_limit": 7.0, "with_bias": True},
}[NAME]


class Layer:
    """One layer of the engine, which notes the kernel that serves each call."""

    def __init__(self, folder, quantization=None, backend="triton", **options):
        self.folder, self.model = folder, layers.Model(folder, backend)
        self.module = self.model.add(quantization, **options)
        self._launches = []
        watch.use_virtual_clock()
        watch.watch_kernels(self._launches.append)

    def groups(self):
        return with_own_groups(self.model.groups(GROUPED_TOKENS))

    def tune(self, *counts):
        """Returns the summary of our kernels' group, which alone is raced."""
        server = Server(token_counts=counts, inference_mode=NAME == "vllm")
        settings = Settings(self.folder / "cache", 600)
        with self.model.context():
            (summary,) = warm_up(lambda: self.groups()[:-1], server, settings, Ranks())
        return summary

    def serve(self, tokens, size=1):
        """Returns the output, and the kernel that made it."""
        generator = torch.Generator().manual_seed(tokens)
        hidden, logits = (torch.randn(tokens, n, generator=generator) for n in (128, 4))
        self._launches.clear()
        output = self.model.serve(self.module, size * hidden.half(), logits)
        ours = [each["gemm"] for each in self._launches if each["gemm"] not in ("up", "down")]
        return output.float(), " ".join(ours) or "backend"


def assert_serves(layer, kernels, limit=0.01, size=1):
    """`kernels` has, by token count, the one that must serve with the backend's output."""
    before = {tokens: layer.serve(tokens, size) for tokens in kernels}
    layer.tune(*kernels)
    for tokens, (stock, kernel_before) in before.items():
        output, kernel = layer.serve(tokens, size)
        assert (kernel_before, kernel) == ("backend", kernels[tokens])
        assert stock.std() > 0.01 and (output - stock).norm() <= limit * stock.norm()


BOTH = {DECODE_TOKENS: "decode", GROUPED_TOKENS: "grouped"}


@pytest.mark.parametrize(
    "name",
    [
        *("fp8 per tensor", "fp8 per channel", "fp8 blocks", "int8 w8a8"),
        pytest.param("int8 blocks", marks=SGLANG_ONLY),
    ],
)
@forked
def test_eight_bit_weights_are_read_with_their_scales(tmp_path, name):
    kernels = BOTH if name == "fp8 blocks" else {DECODE_TOKENS: "decode"}
    assert_serves(Layer(tmp_path, CONFIGS[name]), kernels, limit=0.1)


@pytest.mark.parametrize(
    "options",
    [
        CLAMPED,
        GPT_OSS,
        {"gated": False},
        {"activation": "gelu"},
        # vLLM takes this option only with top-1, which SGLang gets wrong on a CPU.
        {"topk": 1 if NAME == "vllm" else 2, "apply_router_weight_on_input": True},
        pytest.param({"activation": "swiglustep"}, marks=VLLM_ONLY),
        pytest.param({"activation": "gelu_tanh"}, marks=VLLM_ONLY),
        pytest.param(
            {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.5, "swiglu_beta": 1.0}
            | CLAMPED,
            marks=VLLM_ONLY,
        ),
        pytest.param({"gated": False, "gemm1_clamp_limit": 3.0}, marks=SGLANG_ONLY),
        pytest.param(GPT_OSS | {"gate_up_interleaved": False}, marks=SGLANG_ONLY),
        pytest.param({"routed_scaling_factor": 2.5, "inplace": False}, marks=SGLANG_ONLY),
    ],
    ids=lambda options: " ".join(map(str, options.items())),
)
@forked
def test_each_activation_and_option_gives_the_backends_output(tmp_path, options):
    assert_serves(Layer(tmp_path, **options), BOTH, size=8)


@pytest.mark.parametrize(("backend", "weights", "layout"), layers.READABLE)
@forked
def test_a_layout_that_the_engine_has_repacked_gives_tritons_output(
    tmp_path, backend, weights, layout
):
    """Only the backend's own compiled kernel is missing here, so Triton gives the output."""
    model = layers.Model(tmp_path)
    model.dtype, quantization = torch.bfloat16, CONFIGS.get(weights)
    on_triton = model.add(quantization, inter=256)
    repacked = model.add_on(backend, on_triton, quantization, inter=256)
    hidden, logits = torch.randn(GROUPED_TOKENS, 128).bfloat16(), torch.randn(GROUPED_TOKENS, 4)
    expected = model.serve(on_triton, hidden, logits).float()
    model.layers = model.layers[1:]
    with model.context():
        own, _ = with_own_groups(model.groups(GROUPED_TOKENS))
        assert own.experts(0).layout == layout and not own.declined
    for family in own.family.members:
        own.install({GROUPED_TOKENS: family.widest()[0]})
        output = model.serve(repacked, hidden, logits).float()
        assert (output - expected).norm() < (0.1 if weights else 0.02) * expected.norm()


@SGLANG_ONLY
@forked
def test_the_engines_own_warmup_still_reaches_a_backend_that_tunes_or_compiles_then(tmp_path):
    model, served = layers.Model(tmp_path), []
    layer = model.add_on("deep_gemm", model.add(), None)
    del model.layers[0]
    own, _ = with_own_groups(model.groups(GROUPED_TOKENS))
    own.install({1: own.family.members[0].widest()[0]})

    def backend(layer, dispatch_output):
        served.append("backend")
        return plugin_module("symbols").CombineInput(dispatch_output.hidden_states)

    layer.quant_method.apply = backend
    plugin_module("front").leave_to_backends(model.layers, 2)
    for _ in range(3):
        model.serve(layer, torch.ones(1, 128).half(), torch.randn(1, 4))
    assert served == ["backend"] * 2


@VLLM_ONLY
@forked
def test_they_are_raced_in_front_of_a_backend_that_we_do_not_tune(tmp_path):
    layer = Layer(tmp_path, backend="flashinfer_cutedsl", inter=120)
    assert_serves(layer, BOTH)
    (decision, _) = read_cache(tmp_path / "cache").read(Decision)
    assert "before vllm_flash_infer_cute_dslsm90_experts" in decision.environment.switches[-1]
    assert layer.tune(*BOTH).timings == 0


def swap_gate_and_up(experts):
    return experts._replace(layout=Layout(up_first=True))


def forget_the_clamp(experts):
    return experts._replace(activation=experts.activation._replace(limit=None))


def take_other_scales(experts):
    return experts._replace(down=experts.down._replace(scales=experts.down.scales.roll(1, 0)))


FAULTS = [
    (swap_gate_and_up, None, {}),
    (forget_the_clamp, None, GPT_OSS),
    (take_other_scales, CONFIGS["fp8 blocks"], {}),
]


def assert_refused(layer, tokens):
    summary = layer.tune(tokens)
    assert "is wrong at" in summary.failure and layer.serve(tokens)[1] == "backend"
    cache = read_cache(layer.folder / "cache")
    (wrong,) = {rejection.candidate.family for rejection in cache.read(Rejection)}
    assert all(decision.winner.family != wrong for decision in cache.read(Decision))


@pytest.mark.parametrize(("misread", "quantization", "options"), FAULTS)
@forked
def test_a_layer_that_we_misread_is_shown_up_by_the_backend(
    tmp_path, misread, quantization, options
):
    """The float32 reference misreads it in the same way."""
    owner, name = {"vllm": ("front", "experts_of"), "sglang": ("layouts", "on_triton")}[NAME]
    read = getattr(plugin_module(owner), name)
    setattr(plugin_module(owner), name, lambda *call: misread(read(*call)))
    assert_refused(Layer(tmp_path, quantization, **options), DECODE_TOKENS)


@pytest.mark.parametrize(("kernel", "tokens"), [(decode, DECODE_TOKENS), (grouped, GROUPED_TOKENS)])
@forked
def test_an_error_within_the_noise_of_fp8_is_shown_up_by_float32(tmp_path, kernel, tokens):
    run = kernel.run

    def a_little_off(experts, *rest, **options):
        run(experts._replace(output_factor=1.06), *rest, **options)

    kernel.run = a_little_off
    assert_refused(Layer(tmp_path, CONFIGS["fp8 blocks"]), tokens)


@forked
def test_a_kernel_that_lets_padding_reach_other_rows_is_refused(tmp_path):
    run = decode.run

    def leaking(experts, up, down, hidden, weights, ids, output, **options):
        leak = 0 * hidden[-1].clone()
        run(experts, up, down, hidden, weights, ids, output, **options)
        output += leak

    decode.run = leaking
    assert_refused(Layer(tmp_path), DECODE_TOKENS)


@SGLANG_ONLY
@forked
def test_a_kernel_that_is_wrong_only_in_place_is_refused(tmp_path):
    run = decode.run

    def zeroing_first(experts, up, down, hidden, weights, ids, output, **options):
        run(experts, up, down, hidden, weights, ids, output.zero_(), **options)

    decode.run = zeroing_first
    assert_refused(Layer(tmp_path), DECODE_TOKENS)


@forked
def test_reloaded_weights_and_scales_are_the_ones_that_serve(tmp_path):
    layer = Layer(tmp_path, CONFIGS["fp8 blocks"])
    layer.tune(*BOTH)
    before = {tokens: layer.serve(tokens)[0] for tokens in BOTH}
    held = getattr(layer.module, "routed_experts", layer.module)
    changes = {
        "w2_weight": lambda w: (-w.float()).to(w.dtype),
        "w2_weight_scale_inv": lambda s: 2 * s,
    }
    for name, change in changes.items():
        setattr(held, name, torch.nn.Parameter(change(getattr(held, name)), requires_grad=False))
    layer.model.reload(layer.module)
    for tokens, kernel in BOTH.items():
        output, served_by = layer.serve(tokens)
        assert served_by == kernel
        torch.testing.assert_close(output, -2 * before[tokens], atol=1e-3, rtol=0.01)


@forked
def test_a_call_that_no_winner_was_checked_for_goes_to_the_backend(tmp_path, caplog):
    layer = Layer(tmp_path)
    layer.tune(DECODE_TOKENS)
    held = getattr(layer.module, "routed_experts", layer.module)
    narrower = {"w13_weight": held.w13_weight[:, :128], "w2_weight": held.w2_weight[:, :, :64]}
    for name, weights in narrower.items():
        setattr(held, name, torch.nn.Parameter(weights.contiguous(), requires_grad=False))
    logging.getLogger("moe_autotune").addHandler(caplog.handler)
    assert layer.serve(DECODE_TOKENS)[1] == "backend"
    assert "another form than at the start" in caplog.text


@pytest.mark.parametrize(
    ("name", "backend", "reason"),
    [
        ("int4 GPTQ", "marlin", "layout of Marlin"),
        ("int4 AWQ", "triton", "layout of TritonWNA16" if NAME == "vllm" else "packed"),
    ],
)
@forked
def test_other_weights_are_declined_with_the_reason(tmp_path, name, backend, reason):
    (group,) = Layer(tmp_path, CONFIGS[name], backend).groups()
    assert reason in group.declined and not group.why_untuned


@VLLM_ONLY
@forked
def test_a_model_that_sums_its_experts_later_is_declined(tmp_path):
    layer = Layer(tmp_path)
    layer.module.routed_experts.quant_method.moe_kernel.fused_experts.defer_finalize = True
    (group,) = layer.groups()
    assert "sums the experts' outputs by itself" in group.declined
