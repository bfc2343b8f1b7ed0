"""Fixtures that run the program through its real entry, on a cache of the test's own."""

import csv
import io
import sys
from types import SimpleNamespace

import pytest

from moe_autotune import cli
from moe_autotune.store.cache import Cache


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MOE_AUTOTUNE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def run(cache, monkeypatch, capsys):
    def run(*arguments, records=None):
        if records is not None:
            cache.write_bytes(Cache(records).to_bytes())
        monkeypatch.setattr(sys, "argv", ["moe-autotune", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        out, err = capsys.readouterr()
        code = ended.value.code
        error = code if isinstance(code, str) else err.strip() if code else None
        rows = list(csv.DictReader(io.StringIO(out)))
        return SimpleNamespace(out=out, err=err, error=error, rows=rows)

    return run
