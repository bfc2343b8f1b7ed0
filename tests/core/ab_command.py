"""A fixture that runs `ab` through the program's real entry, on a small load."""

import json
import sys
from types import SimpleNamespace

import pytest

from moe_autotune import cli
from moe_autotune.cli import options
from tests.core.mock_server import TIMED_TOKENS


@pytest.fixture
def ab(tmp_path, monkeypatch, capsys):
    """Later options override the small ones. `concurrency` may be empty, for the default."""
    monkeypatch.setenv("MOE_AUTOTUNE_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    monkeypatch.setattr(options, "stop_as_on_ctrl_c", lambda: None)

    def ab(*arguments, concurrency=(1,), as_json=True):
        words = ["--out", tmp_path / "ab", "--starts", 2, "--requests", 2, "--input-tokens", 30]
        words += ["--output-tokens", TIMED_TOKENS, *(f"--concurrency={c}" for c in concurrency)]
        words += ["--json"] * as_json
        monkeypatch.setattr(sys, "argv", ["moe-autotune", "ab", *map(str, [*words, *arguments])])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        code, error = (1, code) if isinstance(code := ended.value.code, str) else (code, "")
        found = json.loads(out) if as_json and out else None
        return SimpleNamespace(code=code, error=error, out=out, err=err, found=found)

    return ab
