"""Our lists of an engine's hook points, loaders and kernels, against the engine's own."""

import hashlib
import importlib

import pytest

from moe_autotune.backends.swaps import PLAIN_LOADERS
from moe_autotune.engine.description import known_engines
from tests.engine.engine import NAME
from tests.engine.forks import forked

VLLM_ONLY, SGLANG_ONLY = pytest.mark.only("vllm"), pytest.mark.only("sglang")


@forked
def test_every_hook_point_is_there():
    symbols = importlib.import_module(f"moe_autotune_{NAME}.symbols")
    names = symbols.SERVER | symbols.MARLIN | symbols.FILES | symbols.OFFLINE
    symbols.verify(names | (symbols.CHOICE if NAME == "vllm" else {}))


@VLLM_ONLY
@forked
def test_vllms_plain_load_formats_have_loaders_that_read_a_checkpoint():
    from vllm.model_executor.model_loader import _LOAD_FORMAT_TO_MODEL_LOADER as loaders

    known = {"DefaultModelLoader", "RunaiModelStreamerLoader", "DummyModelLoader"}
    assert {loaders[name].__name__ for name in PLAIN_LOADERS} == known


@SGLANG_ONLY
@forked
def test_sglangs_plain_load_formats_have_loaders_that_read_a_checkpoint():
    from sglang.srt.configs.load_config import LoadConfig
    from sglang.srt.model_loader.loader import get_model_loader

    formats = {*PLAIN_LOADERS} - {"hf"}  # SGLang refuses that one.
    loaders = {type(get_model_loader(LoadConfig(load_format=name))) for name in formats}
    known = {"DefaultModelLoader", "RunaiModelStreamerLoader", "DummyModelLoader"}
    assert {loader.__name__ for loader in loaders} == known


@VLLM_ONLY
@forked
def test_each_kernel_that_may_be_swapped_is_one_that_vllm_runs_for_that_flag():
    from moe_autotune_vllm.alike import KERNELS
    from moe_autotune_vllm.discovery import source_of

    def kernels_for(flag):
        for module in ("unquantized", "fp8", "int_wna16", "mxfp4", "nvfp4"):
            name = f"vllm.model_executor.layers.fused_moe.oracle.{module}"
            oracle = importlib.import_module(name)
            try:
                found = getattr(oracle, f"map_{module.removeprefix('int_')}_backend")(flag)
            except ValueError:
                continue
            for backend in found if isinstance(found, list) else [found]:
                yield from (source_of(c.__name__) for c in oracle.backend_to_kernel_cls(backend))

    unknown = {flag: {*kernels} - {*kernels_for(flag)} for flag, kernels in KERNELS.items()}
    assert unknown == {flag: set() for flag in KERNELS}


@SGLANG_ONLY
@forked
def test_each_kernel_that_may_be_swapped_is_one_of_sglangs_backends():
    from sglang.srt.layers.moe.utils import MoeRunnerBackend

    from moe_autotune_sglang.alike import KERNELS
    from moe_autotune_sglang.backends import source_of

    assert {flag: (source_of(MoeRunnerBackend(flag).value),) for flag in KERNELS} == KERNELS


@SGLANG_ONLY
def test_the_source_from_which_sglangs_defaults_were_read_has_not_changed():
    """If it has, read these files again, correct `default_backends.csv`, and then this digest."""
    source = known_engines()["sglang"].installed_at() / "srt"
    overrides = (source / "arg_groups").rglob("*.py")
    files = [file for file in overrides if "moe_runner_backend" in file.read_text()]
    files += [source / f"layers/quantization/{name}.py" for name in ("unquant", "fp8", "mxfp4")]
    files.append(source / "layers/quantization/compressed_tensors/compressed_tensors.py")
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(files)))
    assert digest.hexdigest()[:16] == "eb0011d061bce8b3"
