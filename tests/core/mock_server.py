"""A server with OpenAI's completions API, whose faults and speed a test chooses.

It runs in a thread, or as a program that stands for an engine with or without the plugin.
"""

import contextlib
import json
import math
import os
import random
import sys
import threading
import time
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

TIMED_TOKENS = 40
"""Only an answer of this length takes time, so that the untimed requests cost a test nothing."""
_GATHERING_S = 1


@dataclass
class Behaviour:
    model: str = "m"
    context: int = 4096
    key: str = ""
    metrics: str = ""
    first_token_s: float = 0
    other_tokens_s: float = 0
    rounding: float = 0
    """The noise in its logits, which differs between requests."""
    fault: str = ""
    from_concurrency: int = 0
    """The fault shows only once this many requests for log-probabilities have come together."""
    redirect: str = ""
    seen: list = field(default_factory=list)
    """Each request's path, key and body."""
    most_at_a_time: int = 0


def steps(prompt, count, behaviour, fault):
    """Yields each greedy token, with the log-probabilities of the five likeliest."""
    rounding, text = random.Random(f"{behaviour.rounding} {len(behaviour.seen)}"), prompt
    for step in range(count):
        is_off = fault == "other weights" or (fault == "late" and step > 25)
        rng = random.Random(f"{text[-20:]} {is_off}")
        logits = {
            t: rng.gauss(0, 2) + rounding.gauss(0, behaviour.rounding) for t in "abcdefghijkl"
        }
        logits |= {"!": 20} if fault == "!!!!" or (fault, prompt) == ("outlier", "1, 2, 3,") else {}
        whole = math.log(sum(map(math.exp, logits.values())))
        top = {t: logits[t] - whole for t in sorted(logits, key=logits.get, reverse=True)[:5]}
        text += next(iter(top))
        is_nan = fault == "NaN" or (fault == "rare NaN" and prompt == "1, 2, 3,")
        yield text[-1], dict.fromkeys(top, math.nan) if is_nan else top


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_GET(self):
        its = self.server.behaviour
        if self.is_let_in(None):
            model = {"id": its.model, "max_model_len": its.context}
            self.send(
                200, its.metrics if self.path == "/metrics" else json.dumps({"data": [model]})
            )

    def do_POST(self):
        asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        its, active = self.server.behaviour, self.server.active
        if not self.is_let_in(asked):
            return
        if its.redirect:
            self.send(307, "", Location=its.redirect + self.path)
        elif len(asked["prompt"].split()) + asked["max_tokens"] > its.context:
            self.send(400, "the context is too short")
        elif not asked.get("stream"):
            self.send(200, '{"choices": []}')
        else:
            active.add(self)
            if asked.get("logprobs") and its.from_concurrency:
                its.most_at_a_time = max(its.most_at_a_time, len(active))
                time.sleep(_GATHERING_S)
            with contextlib.suppress(ConnectionError):
                self.stream(asked, its.fault * (its.most_at_a_time >= its.from_concurrency))

    def stream(self, asked, fault):
        its, count = self.server.behaviour, asked["max_tokens"]
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        is_timed = count == TIMED_TOKENS
        is_short = fault == "short" or (fault == "short when timed" and is_timed)
        count = min(count, 2) if is_short else {"no choices": 0, "endless": 10**9}.get(fault, count)
        time.sleep(its.first_token_s * is_timed)
        for step, (token, top) in enumerate(steps(asked["prompt"], count, its, fault)):
            while fault == "stall" and not self.server.has_ended.wait(0.05):
                self.chunk(": still here\n\n")
            if fault == "error":
                self.event({"error": {"message": f"out of\nmemory for {its.key}"}})
            if step == 1 and fault in ("cut off", "cut in an event"):
                self.chunk('data: {"choi' * (fault == "cut in an event"))
                self.close_connection = True
                return
            time.sleep(its.other_tokens_s * (is_timed and step == 1))
            logprobs = {"tokens": [token], "token_logprobs": [top[token]], "top_logprobs": [top]}
            has_logprobs = asked.get("logprobs") and fault != "no logprobs"
            self.event({"choices": [{"text": token, "logprobs": has_logprobs and logprobs}]})
        prompt_tokens = len(asked["prompt"].split()) + (fault == "other tokenizer")
        usage = {"prompt_tokens": prompt_tokens, "completion_tokens": count}
        self.event({"choices": [], "usage": usage})
        self.server.active.discard(self)
        self.chunk("data: [DONE]\n\n")
        self.chunk("")

    def is_let_in(self, body):
        its, given = self.server.behaviour, self.headers.get("Authorization", "")
        its.seen.append((self.path, given, body))
        if its.key and given != f"Bearer {its.key}":
            self.send(401, f"a wrong key: {given}")
            return False
        return True

    def send(self, status, text, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(text), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(text.encode())

    def event(self, value):
        self.chunk(f"data: {json.dumps(value)}\n\n")

    def chunk(self, text):
        self.wfile.write(f"{len(text):x}\r\n{text}\r\n".encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self, behaviour, port=0):
        super().__init__(("127.0.0.1", port), Handler)
        self.behaviour, self.active, self.has_ended = behaviour, set(), threading.Event()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, address)


@contextlib.contextmanager
def running(behaviour):
    """Yields the server's address."""
    with Server(behaviour) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.has_ended.set()
            server.shutdown()


def as_engine(folder):
    """Serves as `plan.json` in the folder says for this start, and notes the start there."""
    number = len([*folder.glob("start-*.json")]) + 1
    plans = json.loads((folder / "plan.json").read_text())
    plan = plans.get("all", {}) | plans.get(str(number), {})
    start = {"arguments": sys.argv[1:], "variables": dict(os.environ)}
    print("serving with", *sys.argv[1:])
    if os.environ["MOE_AUTOTUNE"] == "1":
        flag = "--moe-autotune-cache"
        named = [value for name, value in zip(sys.argv, sys.argv[1:], strict=False) if name == flag]
        cache = Path([os.environ["MOE_AUTOTUNE_CACHE"], *named][-1])
        start["cache"] = cache.read_bytes().hex()
        start["journal"] = sorted(file.name for file in Path(f"{cache}.journal").glob("*"))
        cache.write_bytes(cache.read_bytes() + b"traffic")
        Path(f"{cache}.traffic").mkdir()
    (folder / f"start-{number}.json").write_text(json.dumps(start))
    if plan.get("dies"):
        sys.exit(plan.get("last_words", "CUDA is out of memory"))
    if os.environ["MOE_AUTOTUNE"] == "1" or plan.get("has_plugin"):
        usual = {"mode": "use", "reason": "", "chosen_by": "engine", "device": "NVIDIA H100"}
        samples = [["layer_info", usual | each, 1] for each in plan.get("layers", [{}])]
        samples.append(["table_info", {"digest": plan.get("digest", "0123")}, 1])
        samples += [[name, {}, 1] for name in plan.get("above_zero", ["buckets_tuned"])]
        Path(os.environ["_MOE_AUTOTUNE_METRICS"], "1.json").write_text(json.dumps(samples))
    time.sleep(plan.get("start_s", 0))
    Server(Behaviour(**plan.get("behaviour", {})), int(sys.argv[-1])).serve_forever()
