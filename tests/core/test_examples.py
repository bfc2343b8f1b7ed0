"""The files in `examples`. The dry device runs the manifests' commands."""

import re

import kubernetes_validate
import pytest
import yaml

from moe_autotune.monitor.metrics import HELP, PREFIX
from moe_autotune.monitor.summary import Reason
from moe_autotune.offline.server_command import read_command
from tests import ROOT

ITEMS = yaml.safe_load((ROOT / "examples/kubernetes.yaml").read_text())["items"]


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


def test_the_alerts_name_only_metrics_and_reasons_that_exist():
    rules = (ROOT / "examples/alerts.yaml").read_text()
    reasons = "|".join(re.findall(r'reason=~?"(.*?)"', rules)).split("|")
    assert {*re.findall(rf"{PREFIX}(\w+)", rules)} <= {*HELP} and {*reasons} <= {*Reason}
