"""`ab --urls` against mock servers: what it calls wrong, slower and faster, and how it fails."""

import collections
import dataclasses
import socket
import stat

import pytest

from moe_autotune.commands import serving
from moe_autotune.commands.ab import folder, load
from moe_autotune.errors import AutotuneError
from tests.core.ab_command import ab  # noqa: F401
from tests.core.mock_server import TIMED_TOKENS, Behaviour, running

# ruff: noqa: F811

RIGHT = (0, 3, 4)
"""The exit codes for a right B. Two mocks that take no time may seem faster or slower."""


@pytest.fixture
def compare(ab):
    def compare(a, b, *arguments, **options):
        with running(a) as url_a, running(b) as url_b:
            return ab(*arguments, "--urls", f"{url_a}/v1", url_b, **options)

    return compare


def completions(behaviour):
    return [body for _, _, body in behaviour.seen if body]


@pytest.mark.parametrize(
    ("b", "fault"),
    [
        ({"fault": "!!!!"}, "log-probabilities differ"),
        ({"fault": "other weights"}, "log-probabilities differ"),
        ({"fault": "late"}, "log-probabilities differ"),
        ({"fault": "rare NaN"}, "NaN for one"),
        ({"fault": "no logprobs"}, "has no log-probabilities"),
        ({"fault": "other tokenizer"}, "a prompt has 6 tokens in B, and 5 in A"),
        ({"fault": "short"}, f"2 tokens of {TIMED_TOKENS}"),
        ({"fault": "short when timed"}, f"2 tokens of {TIMED_TOKENS}"),
        ({"model": "another"}, "B serves 'another', and A 'm'"),
    ],
)
def test_a_wrong_b_gets_its_own_verdict_and_no_speed(compare, b, fault):
    ended = compare(Behaviour(), Behaviour(**b))
    assert (ended.code, ended.found["verdict"]) == (5, "wrong"), ended
    assert fault in ended.found["faults"][0]
    assert ended.found["difference"] is None and not ended.found["loads"]


def test_a_wrong_answer_is_shown_and_ends_the_comparison_at_once(compare):
    ended = compare(Behaviour(), Behaviour(fault="!!!!"), "--starts", 6, as_json=False)
    assert "B: '!!!!" in ended.out and "Verdict: wrong.\n  in run 2, " in ended.out
    assert "run 3 of" not in ended.err and "agree" not in ended.out


def test_a_fault_of_large_batches_alone_is_found(compare):
    b = Behaviour(fault="!!!!", from_concurrency=2)
    ended = compare(Behaviour(), b, "--requests", 1, concurrency=(1, 4))
    assert ended.code == 5 and "at concurrency 4" in ended.found["faults"][0]


def test_rounding_passes_though_it_changes_answers_and_a_repeats_itself_exactly(compare):
    ended = compare(Behaviour(), Behaviour(rounding=0.05), "--requests", 8)
    assert ended.code in RIGHT and ended.found["differing_answers"]
    assert ended.found["agreement"]["own_gap"] == 0 < ended.found["agreement"]["gap"]


def test_one_answer_that_is_far_off_does_not_outweigh_the_others(compare):
    ended = compare(Behaviour(), Behaviour(fault="outlier"), "--requests", 8)
    assert ended.code in RIGHT and len(ended.found["differing_answers"]) == 1


@pytest.mark.parametrize(("rounding_of_a", "codes"), [(0, (5,)), (0.4, RIGHT)])
def test_the_limit_follows_how_far_a_differs_from_itself(compare, rounding_of_a, codes):
    ended = compare(Behaviour(rounding=rounding_of_a), Behaviour(rounding=0.7), "--requests", 8)
    assert ended.code in codes, ended.found["agreement"]


@pytest.mark.parametrize(
    ("a", "cause"),
    [
        ({"fault": "no logprobs"}, "A gives no log-probabilities"),
        ({"fault": "NaN"}, "A gives no log-probabilities"),
        ({"fault": "short"}, "A answered with 2 tokens"),
        ({"rounding": 5}, "A's log-probabilities differ from its own"),
    ],
)
def test_an_a_that_is_no_reference_is_an_error(compare, a, cause):
    assert cause in compare(Behaviour(**a), Behaviour(**a), concurrency=(1, 2)).error


def test_a_faster_b_exits_with_0(compare):
    a = Behaviour(first_token_s=0.5, other_tokens_s=0.5)
    b = Behaviour(first_token_s=0.1, other_tokens_s=0.1)
    ended = compare(a, b, "--starts", 6, "--requests", 1, as_json=False)
    assert ended.code == 0 and "Verdict: faster, at concurrency 1." in ended.out, ended
    assert "The answers agree" in ended.out and "cannot be told from the plugin's" in ended.out


def test_a_far_later_first_token_is_slower_whatever_the_throughput(compare):
    a, b = Behaviour(first_token_s=0.007, other_tokens_s=2), Behaviour(first_token_s=0.7)
    ended = compare(a, b, "--requests", 1)
    assert ended.code == 4 and ended.found["difference"]["ratio"] > 1
    assert "median_ttft_ms" in ended.found["loads"][0]["worse"]


def test_by_default_there_is_a_verdict_at_1_8_and_32(compare):
    a, b = Behaviour(), Behaviour()
    found = compare(a, b, "--output-tokens", 2, concurrency=()).found
    assert [each["concurrency"] for each in found["loads"]] == [1, 8, 32]
    assert [run["side"] for run in found["runs"]] == [*"AAABBBBBBAAA"]
    of_a, of_b = ([body["prompt"] for body in completions(each)] for each in (a, b))
    # A's first two requests find out how long a prompt must be.
    assert sorted(of_a[2:]) == sorted(of_b)
    assert max(len(prompt.split()) for prompt in of_b) == pytest.approx(30, abs=2)


def test_no_prompt_comes_twice_with_one_salt_and_none_is_saved_or_printed(compare, tmp_path):
    (file := tmp_path / "prompts.txt").write_text("private one\nprivate two\nprivate one\n")
    ended = compare(a := Behaviour(), Behaviour(), "--prompts", file, concurrency=(4,))
    sent = collections.Counter((body["prompt"], body["cache_salt"]) for body in completions(a))
    assert max(sent.values()) == 1 and sum(prompt == "private one" for prompt, _ in sent) > 4
    assert "private" not in ended.out + ended.err + (tmp_path / "ab/runs.json").read_text()
    assert any("give more --prompts" in note for note in ended.found["notes"])


def test_both_sides_get_a_load_that_fits_the_shorter_context_and_a_note_says_so(compare):
    ended = compare(a := Behaviour(), Behaviour(context=32))
    assert ended.code in RIGHT and max(body["max_tokens"] for body in completions(a)) == 8
    assert "prompts were shrunk from 30 to 20 tokens" in ended.out
    assert f"answers were shrunk from {TIMED_TOKENS} to 8 tokens" in ended.out


def test_what_running_servers_say_of_the_plugin_is_noted(compare):
    line = 'moe_autotune_layer_info{device="NVIDIA H100",reason="failed"} 1'
    notes = "\n".join(compare(Behaviour(metrics=line), Behaviour()).found["notes"])
    assert "A has the plugin on" in notes and "no sign of the plugin" in notes
    notes = "\n".join(compare(Behaviour(), Behaviour(metrics=line)).found["notes"])
    assert "A has the plugin on" not in notes and "has the reason 'failed'" in notes


def test_an_emulated_server_gets_no_timings(compare):
    b = Behaviour(metrics='moe_autotune_layer_info{device="Dry H100"} 1')
    ended = compare(Behaviour(), b, as_json=False)
    assert ended.code == 3 and "per second" not in ended.out and "no timings" in ended.out


def test_a_finished_comparison_is_moved_aside_and_all_is_private(compare, tmp_path):
    compare(Behaviour(), Behaviour())
    first = (tmp_path / "ab/runs.json").read_bytes()
    assert str(tmp_path / "ab/earlier-1") in compare(Behaviour(), Behaviour()).err
    assert (tmp_path / "ab/earlier-1/runs.json").read_bytes() == first
    for path in (tmp_path / "ab", *(tmp_path / "ab").rglob("*")):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_two_comparisons_do_not_share_a_folder(compare, tmp_path):
    with folder.opened(tmp_path / "ab", None):
        assert "another comparison is running" in compare(Behaviour(), Behaviour()).error


def test_the_key_goes_to_no_proxy_and_follows_no_redirect(compare, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    with running(third := Behaviour()) as elsewhere:
        monkeypatch.setenv("http_proxy", elsewhere)
        monkeypatch.setenv("no_proxy", "")
        assert compare(Behaviour(key="hush"), Behaviour(key="hush")).code in RIGHT
        ended = compare(Behaviour(), Behaviour(redirect=elsewhere))
    assert f"redirects /v1/completions to {elsewhere}" in ended.error and not third.seen


def test_a_refusal_that_echoes_the_key_is_masked(compare, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    error = compare(Behaviour(key="another"), Behaviour()).error
    assert error.endswith("refused /v1/models with 401: a wrong key: Bearer ***")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("cut off", "was cut off"),
        ("cut in an event", "was cut off"),
        ("no choices", "has no choices"),
        ("error", "sent no completion, but: {"),
        ("endless", "goes on beyond its 32 tokens"),
    ],
)
def test_a_broken_reply_gets_one_line(compare, fault, cause):
    ended = compare(Behaviour(), Behaviour(fault=fault))
    assert cause in ended.error and "\n" not in ended.error and "Traceback" not in ended.err


def test_a_whole_completion_without_choices_gets_one_line():
    with running(Behaviour()) as url, pytest.raises(AutotuneError, match="gave no completion"):
        serving.Client(url).complete("a", 1)


def test_a_stalled_server_is_reported_and_then_given_up(compare, monkeypatch):
    monkeypatch.setattr(load, "USUAL", dataclasses.replace(load.USUAL, stall_s=2))
    monkeypatch.setattr(serving, "PROGRESS_S", 0.1)
    ended = compare(Behaviour(fault="stall"), Behaviour())
    assert "has sent no token for" in ended.error and "0 of 1 requests" in ended.error
    assert "the last token came" in ended.err


def test_a_server_that_only_listens_is_given_up(ab, monkeypatch):
    monkeypatch.setattr(serving, "_LOOKUP_TIMEOUT_S", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute, running(Behaviour()) as url:
        assert "does not answer" in ab("--urls", f"127.0.0.1:{mute.getsockname()[1]}", url).error


def test_a_bad_address_is_refused_before_any_request(ab):
    with running(server := Behaviour()) as url:
        for other in (url.replace("//", "//me:hush@"), url.replace("http", "ftp"), f"{url}?hush"):
            error = ab("--urls", url, other).error
            assert "takes addresses such as" in error and "hush" not in error
        assert "the same server twice" in ab("--urls", url, f"{url}/v1/").error
    assert not server.seen


def test_the_options_of_the_engines_clients_are_still_taken(compare):
    ended = compare(Behaviour(), Behaviour(), "--engine", "vllm", "--tokenizer", "t")
    assert ended.code in RIGHT and "have no effect" in ended.err
