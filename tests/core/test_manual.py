"""The manual and `--help` against the product."""

import csv
import re
import shlex
import shutil
from pathlib import Path

import pytest

from moe_autotune import cli
from moe_autotune.monitor.metrics import HELP
from moe_autotune.monitor.summary import Reason
from moe_autotune.settings import NAMES, SWITCH
from tests import ROOT

PAGES = [ROOT / "README.md", ROOT / "cache/README.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = [
    pytest.param(block, id=f"{page.stem}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"```console\n(.*?)```", page.read_text(), re.S))
]
COMMANDS = [
    *([command.name or command.callback.__name__] for command in cli.app.registered_commands),
    *(["cache", each.name or each.callback.__name__] for each in cli.cache.app.registered_commands),
]


def defaults_table(engine):
    """The manual's table of an engine's default backends."""
    file = ROOT / f"plugins/moe_autotune_{engine.lower()}/default_backends.csv"
    (_, *gpus), *rows = csv.reader(file.read_text().replace("flashinfer_", "fi_").splitlines())
    lines = [f"| {' | '.join(cell or '?' for cell in row)} |" for row in ([engine, *gpus], *rows)]
    return "\n".join([lines[0], "|---" * (1 + len(gpus)) + "|", *lines[1:]])


@pytest.mark.parametrize("block", EXAMPLES)
def test_a_console_example_prints_what_it_shows(block, run, tmp_path, monkeypatch):
    """It runs on a released cache. A folder stands for the Hub's model, and `...` for any text."""
    monkeypatch.delenv("MOE_AUTOTUNE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "benchmarks/models/qwen3-30b-a3b", "Qwen/Qwen3-30B-A3B")
    Path("moe-autotune").mkdir()
    shutil.copy(ROOT / "tests/core/golden/c253738.msgpack", "moe-autotune/cache.msgpack")
    for example in block.split("$ moe-autotune ")[1:]:
        line, _, shown = example.partition("\n")
        ended = run(*shlex.split(line))
        pattern = re.escape(shown).replace(re.escape("...\n"), ".*")
        assert not ended.error and re.fullmatch(pattern, ended.out.replace("\r", ""), re.S), (
            ended.out
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_link_resolves(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_every_command_of_a_page_exists_with_its_options(page, run):
    text = page.read_text().replace("\\\n", " ")
    for line in re.findall(r"moe-autotune ([a-z][^`&\n]*)", text):
        words = line.partition(" -- ")[0].split()
        command = words[: 2 if words[0] == "cache" else 1]
        assert command in COMMANDS, line
        usage = run(*command, "-h").out
        assert all(word in usage for word in words if word.startswith("-")), line


def test_the_source_names_only_pages_that_exist():
    folders = ("moe_autotune", "plugins", "benchmarks")
    files = (file for folder in folders for file in (ROOT / folder).rglob("*.py"))
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and all((ROOT / page).exists() for page in named)


@pytest.mark.parametrize("engine", ["vLLM", "SGLang"])
def test_the_table_of_default_backends_is_the_one_that_plan_reads(engine):
    assert defaults_table(engine) in (ROOT / "docs/support.md").read_text()


def test_every_setting_metric_and_reason_is_in_the_manual():
    names = [*(f"{SWITCH}_{name.upper()}" for name in NAMES), *HELP, *filter(None, Reason)]
    page = (ROOT / "docs/operating.md").read_text()
    assert [name for name in names if f"`{name}`" not in page] == []


def test_help_names_the_settings_and_no_file_and_cuts_nothing_short(run):
    assert all(f"{SWITCH}_{name.upper()}" in run("-h").out for name in NAMES)
    for command in ([], ["cache"], *COMMANDS):
        usage = run(*command, "-h").out
        assert usage == run(*command, "--help").out and ".md" not in usage
        assert "..." not in usage.partition("Commands:")[2]
