from pathlib import Path

import pytest

from moe_autotune.errors import SettingError
from moe_autotune.settings import Mode, Settings, load_settings

ON = {"MOE_AUTOTUNE": "1"}


@pytest.mark.parametrize(
    ("flag", "listed", "environ", "enabled"),
    [
        (None, False, {}, False),
        (None, False, {"MOE_AUTOTUNE": ""}, False),
        (None, False, {"MOE_AUTOTUNE_MODE": "tune"}, False),
        (None, False, ON, True),
        (None, False, {"MOE_AUTOTUNE": " True "}, True),
        (None, True, {}, True),
        ({}, False, {}, True),
        (True, False, {}, True),
        (False, True, ON, False),
        ({}, True, {"MOE_AUTOTUNE": "0"}, False),
        ({"mode": "off"}, False, ON, False),
    ],
)
def test_which_flags_enable_it(flag, listed, environ, enabled):
    assert (load_settings(flag, listed=listed, environ=environ) is not None) == enabled


def test_defaults(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    expected = Settings(tmp_path / "moe-autotune/cache.msgpack", 60, Mode.TUNE, "default")
    assert load_settings(environ=ON | {"MOE_AUTOTUNE_BUDGET": " "}) == expected


def test_the_engines_flag_beats_the_environment_one_setting_at_a_time():
    environ = {"MOE_AUTOTUNE_BUDGET": "5", "MOE_AUTOTUNE_MODE": "USE", "MOE_AUTOTUNE_CACHE": "c"}
    flag = {"budget": 90, "workload": "decode"}
    assert load_settings(flag, environ=environ) == Settings(
        Path.cwd() / "c", 90, Mode.USE, "decode"
    )


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MOE_AUTOTUNE", "maybe"),
        *(("MOE_AUTOTUNE_BUDGET", v) for v in ("0", "-1", "nan", "inf", "1e9", "60s", "1,5")),
        ("MOE_AUTOTUNE_MODE", "fast"),
        *(("MOE_AUTOTUNE_CACHE", v) for v in ("/a/folder/", ".", "~no-such-user/cache")),
        ("MOE_AUTOTUNE_WORKLOAD", "two\nlines"),
    ],
)
def test_a_bad_variable_is_named(name, value):
    with pytest.raises(SettingError) as raised:
        load_settings(environ=ON | {name: value})
    assert str(raised.value).startswith(f"{name}={value!r}: ")


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("yes", "moe_autotune='yes'"),
        ({"budgit": 5}, "moe_autotune.budgit"),
        ({"budget": True}, "moe_autotune.budget=True"),
        ({"cache": 5}, "moe_autotune.cache=5"),
    ],
)
def test_a_bad_flag_is_named(flag, named):
    with pytest.raises(SettingError, match=named):
        load_settings(flag, environ={})


def test_an_unknown_variable_only_warns(caplog):
    assert load_settings(environ=ON | {"MOE_AUTOTUNE_PORT": "tcp://127.0.0.1:80"})
    assert "ignoring MOE_AUTOTUNE_PORT" in caplog.text
