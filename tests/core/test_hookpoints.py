import importlib.util
import sys
import types

import pytest

from moe_autotune.engine.after_import import after_import
from moe_autotune.engine.hookpoints import HookPoints, Name
from moe_autotune.errors import UnsupportedError
from moe_autotune.monitor.counter import StepCounter
from tests.samples import MIXTRAL

NAMES = {
    "version": Name("package:__version__"),
    "step": Name("package:step", {"tokens": 1}, formerly="package:old_step"),
    "recent": Name("package:recent", since=(2, 5)),
}


@pytest.fixture
def points(monkeypatch):
    def make(version, **contents):
        package = types.ModuleType("package")
        vars(package).update(contents, __version__=version)
        monkeypatch.setitem(sys.modules, "package", package)
        return HookPoints("Package", (2, 0), NAMES)

    return make


def step(self, tokens):
    return tokens


@pytest.mark.parametrize("version", ["2.0.0", "2.4.9+rocm700", "2.1.0rc1.dev3", "0.1.dev1+g12"])
def test_an_older_release_may_lack_what_came_later(points, version):
    found = points(version, old_step=step)
    found.verify(NAMES)
    assert (found.get("step"), found.get("recent")) == (step, None)


@pytest.mark.parametrize(
    ("version", "contents", "cause"),
    [
        ("1.9.3", {"step": step}, "Package 1.9.3 is older than 2.0"),
        ("9.0", {"step": step}, "has no package:recent"),
        ("2.0", {}, "has no package:step"),
        ("2.0", {"step": lambda tokens, self: 0}, "package:step does not take tokens"),
    ],
)
def test_what_is_wrong_is_named(points, version, contents, cause):
    with pytest.raises(UnsupportedError, match=cause):
        points(version, **contents).verify(NAMES)


def test_a_step_that_cannot_be_counted_is_served_all_the_same(caplog):
    saved = []
    counter = StepCounter([MIXTRAL], "default", "writer", saved.extend)
    counted = counter.after(step, lambda tokens, *call: (tokens + 0, tokens))
    assert [counted(None, tokens) for tokens in (3, None, None, 0, 3)] == [3, None, None, 0, 3]
    counter.stop()
    assert saved[0].counts == ((3, 3, 2),)
    assert caplog.text.count("cannot count steps") == 1


def test_a_delayed_hook_runs_once_its_module_has_been_imported(tmp_path, monkeypatch):
    (tmp_path / "late_module.py").write_text("VALUE = 7")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    seen = []
    for _ in range(2):
        after_import("late_module", lambda: seen.append(sys.modules["late_module"].VALUE))
    assert importlib.util.find_spec("late_module") and seen == []
    importlib.import_module("late_module")
    assert seen == [7, 7]
    for name in ("late_module", "a_module_that_was_renamed"):
        after_import(name, lambda name=name: seen.append(name))
        assert seen[-1] == name
    del sys.modules["late_module"]
