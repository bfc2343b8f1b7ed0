"""Links that are copied from one report in a browser, and opened on a later one."""

from dataclasses import replace

import pytest

from moe_autotune.records import ModelName
from tests.samples import ENVIRONMENT, MIXTRAL, NOW, decision, measurement
from tests.tools.report_page import browser, on, opened, write_cache  # noqa: F401

SPLIT, SMALL = replace(MIXTRAL, tp_size=2), replace(MIXTRAL, hidden_size=512)
H100, H200, B200 = ENVIRONMENT, on("NVIDIA H200"), on("NVIDIA B200")


def timed(shape, *environments, at=NOW):
    for where in environments:
        yield decision(shape=shape, environment=where, at=at)
        yield measurement(shape=shape, environment=where, at=at)


@pytest.fixture(scope="module")
def links(browser, tmp_path_factory):  # noqa: F811
    """By a word for each, the links that a reader copies from the earlier report."""
    records = [*timed(MIXTRAL, H100), *timed(SPLIT, H100, H200, B200), *timed(SMALL, H100)]
    records += [ModelName(shape, "acme/chat", NOW) for shape in (MIXTRAL, SPLIT)]
    with opened(browser, write_cache(tmp_path_factory.mktemp("then") / "old", records)) as report:
        page, copied = report.page, {}
        for word, find in (("split", "chat TP2 H100"), ("nameless", "hidden 512")):
            report.show("overview", find=find)
            copied[word] = page.get_attribute("#overview a", "href")
        report.show("compare", layout="TP2 EP1")
        for device in ("H200", "B200"):
            page.get_by_label(f"Baseline: VLLM 0.35.0 on NVIDIA {device}").click()
            copied[device] = page.url
        return copied


@pytest.fixture(scope="module")
def report(browser, links, tmp_path_factory):  # noqa: F811
    """The file has another name, layers have more names and twins, and the B200 is gone."""
    other = replace(MIXTRAL, topk=1)
    records = [*timed(MIXTRAL, H100), *timed(SPLIT, H100, H200), *timed(SMALL, H100)]
    records += timed(SPLIT, *(replace(e, triton_version="3.7") for e in (H100, H200)), at=NOW + 1)
    records += [*timed(replace(SPLIT, bias=True), H100), *timed(other, H100, H200, at=NOW + 2)]
    records += [ModelName(shape, "acme/chat", NOW) for shape in (MIXTRAL, SPLIT)]
    records += [ModelName(SPLIT, "acme/base", NOW), ModelName(SMALL, "acme/small", NOW)]
    with opened(browser, write_cache(tmp_path_factory.mktemp("now") / "new", records)) as page:
        yield page


def test_a_link_outlives_a_second_name_a_renamed_file_and_a_longer_label(report, links):
    assert report.follow(links["split"]).filters() == [
        "acme/base, acme/chat",
        "bfloat16, TP2 EP1",
        "vLLM 0.35.0 on NVIDIA H100 80GB HBM3, Triton 3.8.0",
        "default",
    ]
    assert report.text("layer-filters-news") == ""
    assert report.follow(links["nameless"]).filters()[0] == "acme/small"
    assert report.text("layer-filters-news") == ""


def test_a_typed_link_needs_only_one_name_and_is_told_if_it_fits_several_layers(report):
    assert report.show("layer", model="acme/base").filters()[0] == "acme/base, acme/chat"
    assert report.text("layer-filters-news") == ""
    report.show("layer", model="acme/base", environment="vLLM 0.35.0 on NVIDIA H200")
    assert "to “vLLM 0.35.0 on NVIDIA H200, Triton 3." in report.text("layer-filters-news")


def test_a_comparisons_link_keeps_its_model_and_its_baseline_or_says_what_it_took(report, links):
    model, layout, *_ = report.follow(links["H200"]).filters()
    assert model.startswith("Mixtral-8x7B, acme/base, acme/chat (") and layout == "TP2 EP1"
    assert report.text("compare-filters-news") == ""
    assert report.text("ratio-note").endswith("NVIDIA H200, Triton 3.8.0.")
    assert "H200, old” has no rows here" in report.text("baseline-news")
    notice = report.follow(links["B200"]).text("baseline-news")
    assert notice.startswith("The baseline “VLLM 0.35.0 on NVIDIA B200” has no rows here")
