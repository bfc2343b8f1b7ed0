import pytest
from filelock import FileLock

from moe_autotune.commands.demo.model import write_model
from tests.engine import engine  # noqa: F401 - enters emulation


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A function from a tiny model's name to its folder, which all test processes share."""
    shared = tmp_path_factory.getbasetemp().parent / "models"
    if not tmp_path_factory.getbasetemp().name.startswith("popen-"):
        shared = tmp_path_factory.mktemp("models")

    def folder(name):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                write_model(name, shared / name)
        return shared / name

    shared.mkdir(exist_ok=True)
    return folder


@pytest.fixture(scope="session")
def mixtral(models):
    return models("mixtral")
