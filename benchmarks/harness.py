"""Running each measurement in a process of its own, so that memory and start-up are its own."""

import json
import os
import platform
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parent.parent
_RESULT = "RESULT "


def measure(module: str, function: str, **arguments: Any) -> dict[str, Any]:
    """The result of `function(**arguments)`, with the seconds from launch to exit. A failure gives an "error"."""
    source = f"from benchmarks import harness, {module}; harness.answer({module}.{function})"
    started = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", source, json.dumps(arguments)], capture_output=True, text=True, cwd=ROOT
    )
    lines = [line for line in done.stdout.splitlines() if line.startswith(_RESULT)]
    if done.returncode or not lines:
        return {"error": (done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1][:200]}
    return {**json.loads(lines[-1].removeprefix(_RESULT)), "launch_to_exit": time.perf_counter() - started}


def answer(function: Callable[..., dict[str, Any]]) -> None:
    print(f"\n{_RESULT}{json.dumps(function(**json.loads(sys.argv[1])))}")


def peak_resident_bytes() -> int:
    """From /proc where there is one, since ru_maxrss starts at the parent's size."""
    status = Path("/proc/self/status")
    if status.exists():
        return 1024 * int(status.read_text().partition("VmHWM:")[2].split()[0])
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def machine() -> str:
    import torch

    info = Path("/proc/cpuinfo")
    cpu = (
        info.read_text().partition("model name")[2].partition("\n")[0].strip(": \t")
        if info.exists()
        else platform.processor()
    )
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{gpu}{os.cpu_count()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()}), {libraries}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
