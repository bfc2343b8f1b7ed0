"""The files in `examples`. The dry device runs the manifests' commands."""

import re

import kubernetes_validate
import pytest
import yaml

from moe_autotune.monitor.metrics import HELP, PREFIX
from moe_autotune.monitor.summary import Reason
from moe_autotune.offline.server_command import read_command
from tests import ROOT

MANIFESTS = (ROOT / "examples/kubernetes.yaml").read_text()
ITEMS = yaml.safe_load(MANIFESTS)["items"]
TUNE, SERVER, DOWNLOAD = (i["spec"]["template"]["spec"] for i in ITEMS if "template" in i["spec"])


@pytest.mark.parametrize("item", ITEMS, ids=lambda item: item["kind"])
def test_each_manifest_fits_kubernetes_schema(item):
    kubernetes_validate.validate(item, "1.33", strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate(item | {"spec": {"mistake": 1}}, "1.33", strict=True)


def test_the_job_tunes_for_the_deployments_command_which_forces_no_backend():
    job, server = (item["spec"]["template"]["spec"]["containers"][0] for item in ITEMS[1:3])
    assert all(job[field] == server[field] for field in ("image", "args", "env"))
    flags = read_command(server["args"]).flags
    assert (flags.backend, flags.tp) == ("auto", server["resources"]["limits"]["nvidia.com/gpu"])


def claim_behind(pod, variable):
    """The name of the claim that holds the variable's path, or None if it ends with the pod."""
    (container,) = pod["containers"]
    (path,) = (each["value"] for each in container["env"] if each["name"] == variable)
    (name,) = (m["name"] for m in container["volumeMounts"] if path.startswith(m["mountPath"]))
    (volume,) = (each for each in pod["volumes"] if each["name"] == name)
    return volume.get("persistentVolumeClaim", {}).get("claimName")


def test_the_checkpoint_and_the_jobs_compiled_kernels_outlive_their_pods():
    claims = {i["metadata"]["name"]: i["spec"].get("accessModes") for i in ITEMS}
    (checkpoints,) = {claim_behind(pod, "HF_HOME") for pod in (TUNE, SERVER, DOWNLOAD)}
    (builds,) = {claim_behind(pod, "FLASHINFER_WORKSPACE_BASE") for pod in (TUNE, SERVER)}
    assert claims[checkpoints] == claims[builds] == ["ReadWriteMany"]
    for variable in ("TRITON_CACHE_DIR", "VLLM_CACHE_ROOT", "SGLANG_CACHE_DIR"):
        assert claims[claim_behind(TUNE, variable)] and not claim_behind(SERVER, variable)


def test_every_pod_gets_the_token_from_the_secret_that_the_steps_make():
    for pod in (TUNE, SERVER, DOWNLOAD):
        secret = pod["containers"][0]["envFrom"][0]["secretRef"]["name"]
        assert f"create secret generic {secret} --from-literal=HF_TOKEN=" in MANIFESTS


def test_the_arguments_for_sglang_fit_the_pods_gpus_and_port():
    (line,) = re.findall(r"\[sglang, .*\]", MANIFESTS)
    command, server = read_command(yaml.safe_load(line)), SERVER["containers"][0]
    assert command.engine.name == "sglang" and command.target.model == server["args"][2]
    assert command.flags.tp == server["resources"]["limits"]["nvidia.com/gpu"]
    assert f"--port={server['ports'][0]['containerPort']}" in line


def test_the_alerts_name_only_metrics_and_reasons_that_exist():
    rules = (ROOT / "examples/alerts.yaml").read_text()
    reasons = "|".join(re.findall(r'reason=~?"(.*?)"', rules)).split("|")
    assert {*re.findall(rf"{PREFIX}(\w+)", rules)} <= {*HELP} and {*reasons} <= {*Reason}
