"""One start of the real vLLM, in its own process: serves prompts, and reports what it launched.

usage: driver.py JOB.json, under the emulation's environment. The report replaces the job's file.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path
from types import SimpleNamespace

KNOBS = ("BLOCK_SIZE_M", "BLOCK_SIZE_N", "BLOCK_SIZE_K", "GROUP_SIZE_M", "num_warps", "num_stages")


def watch_kernel(worker):
    """Records what reaches the Triton launch, and makes chosen configs misbehave there."""
    from vllm.model_executor.layers.fused_moe.fused_moe import fused_moe_kernel as kernel

    from moe_autotune.measure import timers

    faults, launch = json.loads(os.environ["TEST_FAULTS"]), kernel.run
    worker.launches, clock = [], [0]
    # The device's clock counts the kernel's steps, so that every run has the same winners.
    timers.time = SimpleNamespace(thread_time=lambda: clock[0] / 1000)

    def run(*args, **kwargs):
        config = {knob: kwargs[knob] for knob in KNOBS}
        gemm = "down" if kwargs["MUL_ROUTED_WEIGHT"] else "up"
        worker.launches.append({"tokens": args[3].size(0), "gemm": gemm, "config": config})
        fault = next((f["does"] for f in faults if f["when"].items() <= config.items()), None)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "raise":
            raise RuntimeError("this config is made to fail")
        clock[0] += 1
        if fault == "nothing":  # as fast as a kernel can be, and wrong
            return None
        _, columns, depth = args[1].shape
        steps = -(-columns // config["BLOCK_SIZE_N"]) * -(-depth // config["BLOCK_SIZE_K"])
        clock[0] += steps * config["BLOCK_SIZE_M"]
        return launch(*args, **kwargs)

    kernel.run = run


class Extension:
    def init_worker_extension(self):
        watch_kernel(self)

    def take_launches(self):
        launches, self.launches[:] = list(self.launches), []
        return launches

    def traces_of_plugin(self):
        """Our modules that are imported, and our functions that have taken the place of vLLM's."""
        import types

        patched = []
        for name, module in list(sys.modules.items()):
            if name.startswith("vllm."):
                owners = [module, *(v for v in vars(module).values() if isinstance(v, type))]
                for owner in (*owners, self, self.model_runner):
                    patched += [
                        key
                        for key, value in vars(owner).items()
                        if type(value) is types.FunctionType
                        and "moe_autotune_vllm" in value.__code__.co_filename
                        and "emulation" not in value.__code__.co_filename
                    ]
        ours = [name for name in sys.modules if name.startswith("moe_autotune")]
        return {"patched": sorted(set(patched)), "imported": sorted(ours)}


def main():
    path = Path(sys.argv[1])
    job = json.loads(path.read_text())
    if job["before"]:
        exec(job["before"], {})
    from vllm import LLM, SamplingParams

    llm = LLM(**job["engine"], worker_extension_cls="driver.Extension")
    report = {"warmup": llm.collective_rpc("take_launches"), "logprobs": []}
    sampling = SamplingParams(max_tokens=3, temperature=0, ignore_eos=True, logprobs=-1)
    for length in job["prompts"]:
        prompt = {"prompt_token_ids": [(7 * i + length) % 250 + 3 for i in range(length)]}
        (answer,) = llm.generate([prompt], sampling, use_tqdm=False)
        for step in answer.outputs[0].logprobs:
            report["logprobs"].append([step[token].logprob for token in sorted(step)])
    time.sleep(job["linger_s"])
    report["serving"] = llm.collective_rpc("take_launches")
    report["traces"] = llm.collective_rpc("traces_of_plugin")[0]
    path.write_text(json.dumps(report))
    if job["linger_s"]:
        os.kill(os.getpid(), signal.SIGKILL)  # as servers end: with no exit hook


if __name__ == "__main__":
    main()
