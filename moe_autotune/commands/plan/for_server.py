"""`plan` for a server's own command line."""

import dataclasses
import importlib.util
import json
import shutil
import tempfile
from pathlib import Path

from moe_autotune.commands.plan import Plan, is_finished, plan_model
from moe_autotune.commands.plan.outlook import OF_NO_USE, Outlook, ServerOptions, with_own_kernels
from moe_autotune.errors import InputError
from moe_autotune.formats.model_config import Model, read_model
from moe_autotune.offline.defaults import Limits
from moe_autotune.offline.flags import ServerFlags
from moe_autotune.offline.installed import find_device
from moe_autotune.offline.server_command import ServerCommand, serving_variables, tune_line
from moe_autotune.records import DEFAULT_BACKEND
from moe_autotune.settings import Settings


def plan_server(
    server: ServerCommand, max_tokens: int | None, settings: Settings, version: str, device: str
) -> Plan:
    flags, engine, model = server.flags, server.engine, model_of(server.flags)
    heads = model.text_config.get("num_attention_heads")
    if isinstance(heads, int) and heads % flags.attention_ranks:
        raise InputError(
            f"{engine.title} cannot divide the model's {heads} attention heads among "
            f"{flags.attention_ranks} ranks"
        )
    split = _split_blocks(model, flags.attention_ranks)
    if split and flags.refuses_split_blocks:
        raise InputError(f"{split}, which {engine.title} refuses", fix="use a smaller TP size")
    doubts = [f"{split}, which the engine may refuse"] if split else []

    def limits(usual: Limits) -> Limits:
        sharing = flags.gathered if flags.shares_usual_batch else 1
        batch = flags.batch or usual.max_tokens // sharing
        graphs = flags.graph_sizes or usual.graph_sizes
        sizes = [size for size in graphs if size <= (flags.largest_graph or size)]
        return Limits(batch * flags.gathered, [size * flags.gathered for size in sizes])

    options = ServerOptions(engine.name, version, device or _gpu_here(server), flags.quantization)
    deployment = flags.deployment
    made = plan_model(model, flags.tp, flags.ep, max_tokens, settings, options, limits, deployment)
    outlook = made.outlook
    named, note = flags.backend, "the command names it"
    if named == DEFAULT_BACKEND:
        named = flags.backend_by_variables.get(made.shape.quantization, "")
        note = "the server's variables choose it"
    if outlook and named:
        is_tuned = named == engine.tunable_backends.get(made.shape.quantization)
        note += ", and the engine's own choice or another may be faster"
        outlook = dataclasses.replace(outlook, backend=named, tuned=is_tuned, note=note)
        outlook = with_own_kernels(outlook, engine, made.shape)
    tune, why = _next_step(server, made, outlook, settings)
    if outlook:
        tuned = outlook.tuned and not flags.left_alone
        outlook = dataclasses.replace(outlook, tuned=tuned, next_command=tune, next_why=why)
    return dataclasses.replace(
        made,
        outlook=outlook,
        notes=[*made.notes, *flags.notes, *doubts],
        left_alone=flags.left_alone,
        passed_over=list(flags.passed_over),
        is_backend_named=bool(named),
        next_command=tune,
    )


def _next_step(
    server: ServerCommand, made: Plan, outlook: Outlook | None, settings: Settings
) -> tuple[str, str]:
    """Returns a command, and what it is for."""
    flags, backend_flag = server.flags, server.engine.backend_flag
    if flags.left_alone or (outlook and outlook.next_why == OF_NO_USE):
        return "", OF_NO_USE
    if outlook and outlook.tuned is not None and is_finished(made, outlook):
        why = "nothing is left to tune" + "; add the flag of the advice above" * bool(made.advice)
        return server.line(serving_variables(settings)), why
    if why_fixed := flags.deployment.why_fixed:
        why = f"it tunes this backend, and races no other, because {why_fixed}"
    elif flags.backend != DEFAULT_BACKEND:
        why = f"it tunes {flags.backend}; without {backend_flag} it would race the backends"
    else:
        why = "it races the backends, tunes the winner, and prints the line to serve with"
    if server.wrapped.image:
        why += "; the image must have the plugin, and the cache a volume"
    return tune_line(server, settings), why


def _split_blocks(model: Model, ranks: int) -> str:
    """Says which of the model's dense layers has a share on a rank that splits an fp8 block."""
    config, block = model.text_config, model.weights.block
    stated = str(config.get("quantization_config", ""))
    if model.weights.kind != "fp8_block" or model.weights.method != "fp8" or ranks == 1:
        return ""
    shared = (config.get("n_shared_experts") or 0) * model.shape.inter_size
    sizes = {
        "shared expert": "shared_expert" not in stated.replace("shared_expert_gate", "")
        and (config.get("shared_expert_intermediate_size") or shared),
        "dense layer": config.get("first_k_dense_replace") and config.get("intermediate_size"),
    }
    for layer, size in sizes.items():
        if type(size) is int and size // ranks % block:
            return f"the {layer}'s {size // ranks} rows on a rank split a block of {block}"
    return ""


def model_of(flags: ServerFlags) -> Model:
    """Returns the model as the server's flags change it."""
    model = read_model(flags.model, flags.hub)
    if flags.overrides:
        config = json.loads(model.config_file.read_bytes())
        for name, value in flags.overrides.items():
            is_inner = isinstance(value, dict) and name in ("text_config", "llm_config")
            config[name] = config.get(name, {}) | value if is_inner else value
        with tempfile.TemporaryDirectory(prefix="moe-autotune-") as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            if model.quantization_file:
                shutil.copyfile(model.quantization_file, Path(folder, "hf_quant_config.json"))
            model = dataclasses.replace(read_model(folder), name=model.name)
    shapes = (dataclasses.replace(s, dtype=flags.dtype or s.dtype) for s in model.shapes)
    return dataclasses.replace(model, shapes=tuple(shapes))


def _gpu_here(server: ServerCommand) -> str:
    if not (server.engine.installed_at() and importlib.util.find_spec("torch")):
        return ""
    from moe_autotune.engine.device import device_name

    return "" if (device := find_device()).type == "cpu" else device_name(device)
