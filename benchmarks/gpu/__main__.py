"""Check and time the GPU kernels on this machine's own Python, and write a report as it goes.

Each job has a process of its own, because one bad address spoils a process's CUDA context.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from importlib import metadata
from pathlib import Path

import torch

import stochapprox
from benchmarks.gpu.jobs import DTYPES, MODELS, STATE_DTYPES

_TOY_ENVIRONMENT = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
# By these shares of the time, the checks and the timings must have ended.
_CHECKS_END, _STEPS_END = 0.35, 0.6
_SHOWN_LINES = 12  # of a failed job's errors


class Report:
    def __init__(self, path: Path, seconds: float, is_toy: bool) -> None:
        self.failures = 0
        self._path, self._seconds, self._is_toy = path, seconds, is_toy
        self._start = time.monotonic()
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("", encoding="utf-8")

    def add(self, text: str) -> None:
        print(text, flush=True)
        with self._path.open("a", encoding="utf-8") as file:
            file.write(text + "\n")

    def seconds_until(self, share: float) -> float:
        return max(self._start + share * self._seconds - time.monotonic(), 0.1)

    def output_of(self, module: str, arguments: list[str], share: float) -> str:
        """All that the job printed before it ended, failed, or reached that share of the time."""
        command = [sys.executable, "-X", "utf8", "-u", "-m", f"benchmarks.gpu.{module}", *arguments]
        environment = os.environ | (_TOY_ENVIRONMENT if self._is_toy else {})
        seconds = self.seconds_until(share)
        try:
            done = subprocess.run(command, env=environment, capture_output=True, timeout=seconds)
            output, errors, verdict = done.stdout, done.stderr, done.returncode and "FAILED"
        except subprocess.TimeoutExpired as late:
            output, errors, verdict = late.stdout or b"", late.stderr or b"", "ran out of time"
        text = output.decode(errors="replace")
        if verdict:
            self.failures += 1
            last = errors.decode(errors="replace").splitlines()[-_SHOWN_LINES:]
            text += f"\n**`{' '.join([module, *arguments])}` {verdict}.**\n\n"
            text += "".join(f"    {line}\n" for line in last)
        return text


def _machine(is_toy: bool) -> str:
    installed = {each.name: each.version for each in metadata.distributions()}
    versions = [f"{name} {installed.get(name, 'absent')}" for name in ("torch", "triton", "numba")]
    device = "No GPU: toy sizes, in Triton's interpreter"
    if not is_toy:
        gpu = torch.cuda.get_device_properties(0)
        device = f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    python = f"stochapprox {stochapprox.__version__}, Python {platform.python_version()}"
    return f"{device}. {os.cpu_count()} CPUs. {', '.join([python, *versions])}."


def main() -> None:
    parser = argparse.ArgumentParser("make gpu", description=__doc__)
    add = parser.add_argument
    add("--out", type=Path, default=Path("runs/gpu-report.md"), help="(default: %(default)s)")
    add("--minutes", type=float, default=7.5, help="(default: %(default)s)")
    add("--toy", action="store_true", help="on the CPU, only to see that it runs")
    options = parser.parse_args()
    if not (options.toy or torch.cuda.is_available()):
        raise SystemExit(
            "PyTorch finds no CUDA GPU. To try the command without one, add ARGS=--toy"
        )
    report, toy = Report(options.out, 60 * options.minutes, options.toy), ["--toy"] * options.toy
    report.add(f"# GPU report\n\n{_machine(options.toy)}\n\n## Kernels against the reference")

    # Compiling takes most of the checks' time, so they run at once. Triton keeps the binaries.
    checks = [[dtype, state] for dtype in DTYPES for state in STATE_DTYPES]
    with ThreadPoolExecutor(max((os.cpu_count() or 1) // 2, 1)) as pool:
        jobs = [each + toy for each in (checks[:1] if toy else checks)]
        for output in pool.map(lambda each: report.output_of("kernels", each, _CHECKS_END), jobs):
            report.add(output)

    report.add("## The step")
    for model in ["toy"] if toy else list(MODELS)[1:]:
        report.add(report.output_of("steps", [model], _STEPS_END))

    report.add("## Time to a loss")
    report.add(report.output_of("race", [f"{report.seconds_until(1):.0f}", *toy], 1))
    report.add(f"Jobs that failed or ran out of time: {report.failures}.")
    print(f"The report is in {options.out}. Please send it to us.")
    sys.exit(bool(report.failures))


if __name__ == "__main__":
    main()
