"""What `make test-tools` installs. A missing tool is a failure, never a skip."""

from tests import ROOT

AICONFIGURATOR = ROOT / ".venv-aiconfigurator"
(MODEL_CONFIGS,) = AICONFIGURATOR.glob("lib/*/site-packages/aiconfigurator_core/model_configs")
