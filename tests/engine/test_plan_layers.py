"""What `plan` reads from a config, against the layers that the real engine builds of it.

The helpers are imported inside each test's own process, as they import all of the engine's models.
"""

import json
import pickle
import re

import pytest

import moe_autotune
from moe_autotune.devices import GPUS
from moe_autotune.formats.model_config import read_model
from moe_autotune.policy.buckets import plan_buckets
from moe_autotune.quantization import is_tunable
from tests.engine.engine import NAME, plugin_module
from tests.engine.forks import forked, in_fork
from tests.engine.quantizations import QUANTIZATIONS

pytestmark = pytest.mark.full

UNCHECKED_ARCHITECTURES = {
    "vllm": [
        # Their code refuses to be imported or built without a GPU.
        "HYV4Flash|MistralLarge4|Dots3Note",
        # They need code or files from their checkpoints, besides the config.
        "NemotronHPuzzle|Ovis2_6_Moe|Step3p7",
        # We have no config of theirs that is complete enough.
        "Gemma4ForSlotDecision|HYV4VL|MuseSpark|Nemotron4",
    ],
    "sglang": [
        # Their code refuses to be built without a GPU.
        "Dbrx|Dots3Note|Ernie5",
        # SGLang's own code for them fails, whatever the config.
        "InternS1Pro",
        # They need server options of their own, and the builds here take those of a plain model.
        "InklingForCond|Nemotron4",
        # We have no config of theirs that is complete enough.
        "MuseSpark|NemotronH_Omni|UnlimitedOCRV2",
    ],
}[NAME]
"""Patterns of the architectures that are left out. Any other must be built."""
UNCHECKED_QUANTIZATIONS = {
    "vllm": [
        # vLLM does not have these methods, or no longer loads them.
        "int8 blocks|w8a8_|fbgemm",
        # Their kernels need a GPU.
        "int8 w8a|Quark int8|int4 AWQ|AutoRound|.*(GPTQ|w4afp8|mxfp4|nvfp4 weights|fp4 experts)",
    ],
    "sglang": [
        # SGLang does not have these methods or schemes, or reads them as others.
        "int8 w8a8|Quark int8|fbgemm|.*fp4 experts|ModelOpt (mixed|fp8 .)|compressed mx",
        # Their kernels need a GPU.
        "int8 w8a16|int4 AWQ|compressed (int|in two)|.*(GPTQ|mxfp[48]|nvfp4)",
    ],
}[NAME]


def in_own_process(folder, work):
    """Returns the result of `work`, or else the last line that it printed."""
    result, log = folder / "result", folder / "log"
    in_fork(lambda: result.write_bytes(pickle.dumps(work())), log)
    return (
        pickle.loads(result.read_bytes())
        if result.exists()
        else log.read_text().strip().splitlines()[-1][:150]
    )


def planned(folder, **options):
    made = moe_autotune.plan(folder, cache=folder / "none", **options)
    return [made.shape, *made.other_shapes]


def sizes(shapes):
    return {(s.num_experts, s.topk, s.hidden_size, s.inter_size, s.gated, s.dtype) for s in shapes}


def differing_sizes(configs, root):
    from tests.engine import architectures as engine

    plain, differing = engine.write(engine.SMALL, root / "plain"), {}
    has_own_code = plugin_module("defaults").DEFAULTS.has_own_code
    for name, config in configs.items():
        folder = engine.write(config, root / name)

        def build(folder=folder, config=config):
            engine.load(config["architectures"][0])
            return sizes(engine.first_layers(folder, plain))

        theirs = in_own_process(folder, build)
        try:
            ours = sizes(planned(folder))
        except moe_autotune.AutotuneError as error:
            ours = set() if "is a dense model" in str(error) else str(error)
        else:
            if has_own_code(read_model(str(folder))):
                ours = set()
        if ours != theirs:
            differing[name] = f"plan gives {ours}, and the engine {theirs}"
    return differing


def is_checked(name, unchecked):
    return not any(re.match(pattern, name) for pattern in unchecked)


@pytest.fixture(autouse=True)
def _own_code_stays_here(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )


@forked
def test_every_architecture_has_the_sizes_that_plan_gives(tmp_path):
    from tests.engine import architectures as engine

    names = [name for name in engine.MODULES if is_checked(name, UNCHECKED_ARCHITECTURES)]
    configs = {name: config for name in names if (config := engine.config_of(name))}
    assert len(configs) > 85
    differing = differing_sizes(configs, tmp_path)
    assert not differing, json.dumps(differing, indent=0)


@forked
def test_published_models_have_the_sizes_that_plan_gives(tmp_path):
    from tests.engine import architectures as engine
    from tests.tools.installed import MODEL_CONFIGS

    configs = {}
    for path in sorted(MODEL_CONFIGS.glob("*_config.json")):
        config = json.loads(path.read_text())
        for level in (config, config.get("text_config", {})):
            level.pop("quantization_config", None)
            level.pop("auto_map", None)
        # Without a dtype the engines differ, and `plan` says that it does not know.
        config.setdefault("dtype", "bfloat16")
        (name,) = config.get("architectures", [""])
        if "expert" in str(config) and name in engine.MODULES:
            # Nemotron has models with and without a latent space.
            configs.setdefault(f"{name}{config.get('moe_latent_size') or ''}", config)
    if NAME == "sglang":
        del configs["KimiK3ForConditionalGeneration"]  # it asks for all its memory at once
    assert len(configs) > 15
    differing = differing_sizes(configs, tmp_path)
    assert not differing, json.dumps(differing, indent=0)


@forked
def test_every_quantization_gives_the_weights_that_plan_gives(tmp_path):
    from tests.engine import architectures as engine

    def kinds(shapes):
        return {(s.quantization, is_tunable(s.quantization) and s.quant_block) for s in shapes}

    engine.load(engine.SMALL["architectures"][0])
    flags = plugin_module("defaults").DEFAULTS.on_loading
    cases = {name: (config, "") for name, config in QUANTIZATIONS.items()}
    cases |= {f"--quantization {flag}": (None, flag) for flag in flags}
    differing = {}
    for name, (config, flag) in cases.items():
        if not is_checked(name, UNCHECKED_QUANTIZATIONS):
            continue
        changes = {"quantization_config": config} if config else {}
        changes |= {"dtype": "float16"} if "AWQ" in name else {}
        folder = engine.write(engine.SMALL | changes, tmp_path / name.replace(" ", "_"))

        def build(folder=folder, flag=flag):
            groups = engine.built_groups(read_model(str(folder)), flag)
            return kinds(group.shape for group in groups)

        ours = kinds(planned(folder, engine=NAME, quantization=flag))
        if ours != (theirs := in_own_process(folder, build)):
            differing[name] = f"plan gives {ours}, and the engine {theirs}"
    assert not differing, json.dumps(differing, indent=0)


@pytest.mark.parametrize("quantization", [None, "fp8 blocks", "fp8 per tensor"])
@pytest.mark.parametrize("max_tokens", [600, 2048])
@forked
def test_the_buckets_are_those_of_the_engines_own_stock(tmp_path, quantization, max_tokens):
    from tests.engine import architectures as engine

    changes = {"quantization_config": QUANTIZATIONS[quantization]} if quantization else {}
    folder = engine.write(engine.SMALL | {"num_experts": 36} | changes, tmp_path / "model")
    engine.load(engine.SMALL["architectures"][0])
    (group,) = engine.built_groups(read_model(str(folder)), max_tokens=max_tokens)
    graphs = plugin_module("defaults").DEFAULTS.limits(GPUS["L40S"], 1).graph_sizes
    theirs = plan_buckets(group.shape, {}, graphs, max_tokens, group.stock)
    made = moe_autotune.plan(folder, device="L40S", max_tokens=max_tokens, cache=folder / "none")
    assert (made.outlook.backend, made.outlook.bundled) == ("triton", [])
    assert made.buckets == [bucket.tokens for bucket in theirs]


@pytest.mark.only("vllm")
def test_the_graph_sizes_on_blackwell_are_vllms():
    from vllm.config import compilation

    from moe_autotune_vllm.defaults import DEFAULTS

    theirs = {
        *compilation.prefill_cudagraph_capture_grid(8192),
        *compilation.decode_cudagraph_capture_grid(1024),
    }
    assert DEFAULTS.limits(GPUS["B200"], 1).graph_sizes == sorted(theirs)
