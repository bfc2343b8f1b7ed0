"""The Python API and the command line of commit c253738 still work, on a cache that it wrote.

Every expectation here is written out from that commit, and these tests pass on it. Additions are
allowed. A failure means that a user's program would break, so mend the source and not the test.
What needs an engine is checked as far as it goes without one. The commands that read or write
files are in `test_compatibility_files.py`.
"""

import importlib
import inspect
import json
import pkgutil
import re
from pathlib import Path

import pytest

import moe_autotune
from tests.core.release import (  # noqa: F401
    H100,
    SHAPE,
    VERSIONS,
    assert_has,
    command,
    folder,
)

# ruff: noqa: F811

REQUIRED = inspect.Parameter.empty
SERVER_OPTIONS = {"engine": "", "tp": 1, "ep": 1, "quantization": "", "moe_backend": "auto"}
# Each function has its positional parameters and then its keyword-only ones, with their defaults.
SIGNATURES = {
    "plan": (
        {"model": REQUIRED},
        {"tp": 1, "ep": 1, "max_tokens": None, "workload": "", "cache": None},
    ),
    "tune": (
        {"model": REQUIRED},
        SERVER_OPTIONS
        | {"tokens": (), "max_tokens": None, "budget_s": 3600.0, "trust_remote_code": False}
        | {"workload": "", "cache": None, "progress": object},
    ),
    "doctor": ({"model": ""}, SERVER_OPTIONS | {"trust_remote_code": False, "cache": None}),
    "report": ({"files": (), "output": "report.html"}, {}),
    "show": ({"file": None}, {}),
    "convert": ({"source": REQUIRED, "target": REQUIRED}, {}),
    "compare": ({"a": REQUIRED, "b": REQUIRED}, {"only_a": "", "only_b": ""}),
    "import_files": (
        {"files": REQUIRED},
        {"model": "", "workload": "", "skip_bad": False, "cache": None},
    ),
    "export": (
        {"output": REQUIRED},
        {"format": "", "engine": "", "version": "", "device": "", "model": "", "stock": False}
        | {"workload": "", "aiconfigurator": None, "system": "", "cache": None},
    ),
}
FIELDS = {
    "LayerShape": " ".join(SHAPE),
    "Plan": "model shape tunable buckets observed cached bundled",
    "Tuned": "shape device unfinished",
    "Diagnosis": "findings",
    "Comparison": "rows only_a only_b notes",
    "Imported": "taken refused",
}
PLAN = {
    "model": "mixtral",
    "tunable": True,
    "buckets": [16, 1, 2, 4, 8],
    "observed": [16, 1],
    "cached": [
        # That release left out 16, which a start does race, as its routing has changed since.
        VERSIONS | {"shape": SHAPE, "decided": [1, 16], "missing": [2, 4, 8, 16], "latency_rows": 6}
    ],
    "bundled": dict,
}
NO_ENGINE = "is not installed here"
FINDINGS = [
    {"topic": "engine", "status": "fail", "text": f"sglang {NO_ENGINE}", "fix": str},
    {"topic": "settings", "status": "ok", "text": str, "fix": ""},
    {"topic": "cache", "status": "ok", "text": "cache.msgpack holds 10 decisions", "fix": ""},
]


def test_every_public_name_is_still_there():
    assert {*SIGNATURES, *FIELDS, "AutotuneError", "__version__"} <= {*moe_autotune.__all__}
    assert re.match(r"\d+\.\d+\.\d+", moe_autotune.__version__)
    assert issubclass(moe_autotune.AutotuneError, Exception)


def test_the_functions_stay_functions_after_the_submodules_are_imported():
    """Importing a submodule binds its name in the package, which would hide a function."""
    for module in pkgutil.iter_modules(moe_autotune.__path__):
        assert module.name not in moe_autotune.__all__
        if module.name != "__main__":
            importlib.import_module(f"moe_autotune.{module.name}")
    assert all(inspect.isfunction(getattr(moe_autotune, name)) for name in SIGNATURES)


@pytest.mark.parametrize("name", SIGNATURES)
def test_a_function_keeps_its_parameters_and_their_defaults(name):
    positional, by_name = SIGNATURES[name]
    signature = inspect.signature(getattr(moe_autotune, name))
    assert list(signature.parameters)[: len(positional)] == list(positional)
    signature.bind(*positional.values(), **by_name)
    signature.bind(**positional, **by_name)
    defaults = {name: default for name, default in positional.items() if default is not REQUIRED}
    assert_has({n: p.default for n, p in signature.parameters.items()}, defaults | by_name)


@pytest.mark.parametrize("name", FIELDS)
def test_a_class_takes_its_fields_by_position_and_by_name(name):
    kind, values = getattr(moe_autotune, name), {field: field for field in FIELDS[name].split()}
    assert kind(*values) == kind(**values)
    assert_has(kind(*values), values)


def test_a_layer_shape_keeps_its_defaults_its_properties_and_its_text():
    assert_has(moe_autotune.LayerShape(8, 2, 4096, 14336, "bfloat16"), SHAPE)
    shape = moe_autotune.LayerShape(**SHAPE | {"tp_size": 2, "ep_size": 4})
    sizes = {"local_experts": 2, "sharded_intermediate": 7168, "up_columns": 14336}
    assert_has(shape, sizes | {"weight_bytes": 2, "expert_bytes": 176_160_768})
    assert shape.active_experts(1) == shape.active_experts(tokens=1) == 0.5
    assert {shape: str(shape)}[shape] == (
        "8 experts, top-2, hidden 4096, intermediate 14336, bfloat16, TP2 EP4"
    )


def test_plan_gives_the_same_fields_and_keys(command):
    options = {"tp": 1, "ep": 1, "max_tokens": 16, "workload": "decode", "cache": "cache.msgpack"}
    planned = moe_autotune.plan("mixtral", **options)
    assert isinstance(planned, moe_autotune.Plan)
    assert isinstance(planned.shape, moe_autotune.LayerShape)
    assert_has(planned, PLAN | {"shape": SHAPE})
    assert moe_autotune.plan(model=Path("mixtral"), **options) == planned

    flags = "--max-tokens 16 --workload decode --cache cache.msgpack"
    per_rank = {"local_experts": 8, "sharded_intermediate": 14336}
    assert_has(json.loads(command(f"plan mixtral {flags} --json")), PLAN | SHAPE | per_rank)
    assert "TP2 EP4" in command("plan mixtral/config.json --tp 2 --ep 4")


def test_tune_takes_every_argument_and_then_misses_its_engine(command):
    options = {"engine": "sglang", "tp": 2, "ep": 2, "quantization": "fp8", "moe_backend": "triton"}
    options |= {"tokens": [1, 8], "max_tokens": 8, "budget_s": 5, "trust_remote_code": True}
    options |= {"workload": "decode", "cache": "new", "progress": print}
    with pytest.raises(moe_autotune.AutotuneError, match=NO_ENGINE):
        moe_autotune.tune("mixtral", **options)
    with pytest.raises(moe_autotune.AutotuneError, match=NO_ENGINE):
        moe_autotune.tune(model=Path("mixtral"), **options)
    assert NO_ENGINE in command("tune mixtral --engine vllm", code=1)


@pytest.mark.parametrize(("unfinished", "code"), [(0, 0), (3, 1), (None, 130)])
def test_the_tune_command_hands_on_its_flags_and_exits_by_the_result(
    command, monkeypatch, unfinished, code
):
    def tune(model, **options):
        given.update(options, model=model)
        if unfinished is None:
            raise KeyboardInterrupt
        return [moe_autotune.Tuned(moe_autotune.LayerShape(**SHAPE), H100, unfinished)]

    given = {}
    monkeypatch.setattr(f"{moe_autotune.tune.__module__}.tune", tune)
    command(
        "tune mixtral --engine sglang --tp 2 --ep 4 --quantization fp8 --moe-backend triton "
        "--tokens 1,8 --tokens 64 --max-tokens 128 --budget 5 --trust-remote-code "
        "--workload decode --cache new",
        code,
    )
    options = {"engine": "sglang", "tp": 2, "ep": 4, "quantization": "fp8", "moe_backend": "triton"}
    options |= {"tokens": [1, 8, 64], "max_tokens": 128, "budget_s": 5, "trust_remote_code": True}
    assert_has(given, options | {"model": "mixtral", "workload": "decode", "cache": Path("new")})


def test_doctor_gives_the_same_fields_and_keys(command):
    options = {"engine": "sglang", "tp": 2, "ep": 2, "quantization": "fp8", "moe_backend": "triton"}
    options |= {"trust_remote_code": True, "cache": "cache.msgpack"}
    diagnosis = moe_autotune.doctor("mixtral", **options)
    assert isinstance(diagnosis, moe_autotune.Diagnosis)
    assert moe_autotune.doctor(model="mixtral", **options) == diagnosis
    flags = "--engine sglang --tp 2 --ep 2 --quantization fp8 --moe-backend triton"
    line = f"doctor mixtral {flags} --trust-remote-code --cache cache.msgpack --json"
    printed = json.loads(command(line, code=1))
    assert diagnosis.ok is printed["ok"] is False
    for expected in FINDINGS:
        topic = expected["topic"]
        assert_has(next(f for f in diagnosis.findings if f.topic == topic), expected)
        assert_has(next(f for f in printed["findings"] if f["topic"] == topic), expected)


def test_doctor_exits_with_0_if_nothing_fails(command, monkeypatch):
    healthy = moe_autotune.Diagnosis(moe_autotune.doctor().findings[1:])
    monkeypatch.setattr(f"{moe_autotune.doctor.__module__}.doctor", lambda *_, **__: healthy)
    assert json.loads(command("doctor --json"))["ok"] is True


def test_demo_takes_every_flag_and_then_misses_its_engine(command):
    assert f"vllm {NO_ENGINE}" in command("demo", code=1)
    for engine, model in (("vllm", "mixtral"), ("sglang", "deepseek")):
        line = f"demo --engine {engine} --model {model} --out out --cache new"
        assert f"{engine} {NO_ENGINE}" in command(line, code=1)
