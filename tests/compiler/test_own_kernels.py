"""What the compiler makes of our kernels for sm_90. They need no engine, and run on any Triton."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest
import torch
import triton
from triton.backends.compiler import GPUTarget

from moe_autotune.families import own_families
from moe_autotune.families.base import H100
from moe_autotune.kernels import decode, decode_device, grouped
from moe_autotune.kernels.experts import Activation, Experts, Layout, Matrices
from moe_autotune.measure.compile_worker import OfflineDriver, _stack_bytes
from moe_autotune.measure.kernel_source import describe_kernel, load_kernel
from moe_autotune.records import LayerShape
from moe_autotune.search.belief import Grid

QWEN = LayerShape(128, 8, 2048, 768, "bfloat16")
DEEPSEEK = LayerShape(256, 8, 7168, 2048, "bfloat16", tp_size=8)
FP8 = {"quantization": "fp8_block", "quant_block": 128}
GPT_OSS = Activation("silu", 7.0, alpha=1.702, beta=1.0)
LAYERS = {
    "bf16 in runs of 32": (QWEN, {"layout": Layout(32, up_first=True)}),
    "fp8 blocks": (dataclasses.replace(DEEPSEEK, **FP8), {}),
    "fp8 blocks under EP": (dataclasses.replace(DEEPSEEK, tp_size=1, ep_size=8, **FP8), {}),
    "int8 by channel": (dataclasses.replace(QWEN, quantization="int8"), {}),
    "fp16 Mixtral": (LayerShape(8, 2, 4096, 14336, "float16", tp_size=2), {}),
    "gpt-oss": (
        LayerShape(32, 4, 2880, 2880, "bfloat16", bias=True),
        {"layout": Layout(1), "activation": GPT_OSS},
    ),
}
SOURCE = Path(inspect.getfile(decode_device)).read_text().splitlines()
WEIGHT_LOADS = {n for n, line in enumerate(SOURCE, 1) if re.search(r"tl\.load\(\w*tile", line)}


def experts_of(shape, options):
    """Their memory is never touched, so it is never allocated."""
    kinds = {"": getattr(torch, shape.dtype), "fp8_block": torch.float8_e4m3fn, "int8": torch.int8}
    block, inner, matrices = shape.quant_block, shape.sharded_intermediate, []
    for rows, depth in ((2 * inner, shape.hidden_size), (shape.hidden_size, inner)):
        values = torch.empty(2, rows, depth, dtype=kinds[shape.quantization])
        size = (2, rows // block, depth // block) if block else (2, rows)
        scales = torch.empty(size) if shape.quantization else None
        bias = torch.empty(2, rows) if shape.bias else None
        matrices.append(Matrices.of(values, scales, block and (block, block), bias))
    expert_map = torch.empty(shape.num_experts, dtype=torch.int32) if shape.ep_size > 1 else None
    return Experts(*matrices, expert_map=expert_map, **options)


@pytest.fixture
def build(monkeypatch):
    """Compile the configs that a search tries first at a token count, and return the kernels."""
    triton.runtime.driver.set_active(OfflineDriver(GPUTarget("cuda", 90, 32)))
    built = []
    for kernel in (*decode.KERNELS, *grouped.KERNELS):

        def only_compile(*args, run=kernel.run, **named):
            built.append(run(*args, **named | {"warmup": True}))

        monkeypatch.setattr(kernel, "run", only_compile)

    def build(name, module, tokens, *more):
        shape, options = LAYERS[name]
        (family,) = own_families(shape, H100, [module.__name__.rpartition(".")[2]]).members
        grid = Grid(family, family.candidates())
        first = grid.candidates[grid.estimate(tokens).argmin()]
        hidden = torch.empty(tokens, shape.hidden_size, dtype=getattr(torch, shape.dtype))
        routing = (torch.empty(tokens, shape.topk, dtype=t) for t in (torch.float32, torch.int32))
        call = experts_of(shape, options), first.up.to_dict(), first.down.to_dict()
        module.run(*call, hidden, *routing, hidden, *more, overlap=True)
        return built

    return build


def weight_loads(lines):
    """Returns the bits that each load of weights takes at once, by its place in the PTX."""
    (file,) = (line.split()[1] for line in lines if ".file" in line and "decode_device" in line)
    loads, is_of_weights, is_inline = {}, False, False
    for place, line in enumerate(lines):
        # Inside a piece of inline assembly, newer releases count the source's lines on.
        is_inline = "begin inline" in line or (is_inline and "end inline" not in line)
        if not is_inline and (source := re.match(r"\s*\.loc\s+(\d+) (\d+)", line)):
            is_of_weights = source[1] == file and int(source[2]) in WEIGHT_LOADS
        elif is_of_weights and (load := re.search(r"ld\.global\S*?(?:\.v(\d))?\.b(\d+)", line)):
            loads[place] = int(load[1] or 1) * int(load[2])
    return loads


def inner_part(lines, loads):
    """Returns the lines from the first load of weights to the last, and those of their loops."""
    labels = {line.split(":")[0]: place for place, line in enumerate(lines) if line[:3] == "$L_"}
    first, last = min(loads), max(loads)
    for place, line in enumerate(lines):
        jump = re.search(r"bra\S*\s+(\S+);", line)
        if jump and any(labels[jump[1]] < load < place for load in loads):
            first, last = min(first, labels[jump[1]]), max(last, place)
    return lines[first:last]


@pytest.mark.parametrize("tokens", [1, 8])
@pytest.mark.parametrize("name", LAYERS)
def test_the_decode_kernel_streams_its_weights_through_registers(build, name, tokens):
    up, down = build(name, decode, tokens)
    for kernel in (up, down):
        lines = kernel.asm["ptx"].splitlines()
        loads = weight_loads(lines)
        assert min(loads.values()) >= 64 and _stack_bytes(kernel) == 0
        assert [line for line in inner_part(lines, loads) if re.search(r"shared|bar\.", line)] == []


@pytest.mark.parametrize(
    ("name", "tokens"), [("bf16 in runs of 32", 32), ("fp8 blocks", 4096), ("gpt-oss", 512)]
)
def test_the_grouped_kernel_feeds_the_tensor_cores_by_tma(build, name, tokens):
    def align(ids, block, experts):
        return [torch.empty(4096, dtype=torch.int32) for _ in range(3)]

    *_, up, down, total = build(name, grouped, tokens, align)
    for gemm in (up, down):
        assert "cp.async.bulk.tensor" in gemm.asm["ptx"] and "wgmma.mma_async" in gemm.asm["ptx"]
        assert gemm.metadata.shared <= H100.shared_bytes
    assert [_stack_bytes(kernel) for kernel in (up, down, total)] == [0, 0, 0]
    assert re.search(r"ld\.global\S*\.v[24]\.b32", total.asm["ptx"])


@pytest.mark.parametrize("kernel", [*decode.KERNELS, *grouped.KERNELS], ids=lambda k: k.__name__)
def test_a_compiler_process_rebuilds_the_same_kernel_from_its_source(kernel):
    assert load_kernel(describe_kernel(kernel)).cache_key == kernel.cache_key
