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

from hf_clm.system.types import Json, JsonObject

ROOT = Path(__file__).parent.parent
_RESULT = "RESULT "


def measure(module: str, function: str, **arguments: Json) -> JsonObject:
    """The result of `function(**arguments)`, with the seconds from launch to exit. A failure gives an "error"."""
    source = f"from benchmarks import harness, {module}; harness.answer({module}.{function})"
    started = time.perf_counter()
    command = [sys.executable, "-c", source, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT)
    seconds = time.perf_counter() - started
    lines = [line for line in done.stdout.splitlines() if line.startswith(_RESULT)]
    if done.returncode or not lines:
        complaints = done.stderr.strip().splitlines()
        return {"error": complaints[-1][:200] if complaints else f"exit status {done.returncode}"}
    result = json.loads(lines[-1].removeprefix(_RESULT))
    return {**result, "launch_to_exit": seconds}


def answer(function: Callable[..., JsonObject]) -> None:
    """The other side of `measure`, in the process that it has launched."""
    result = function(**json.loads(sys.argv[1]))
    print(f"\n{_RESULT}{json.dumps(result)}")


def peak_resident_bytes() -> int:
    """From /proc where there is one, since ru_maxrss starts at the parent's size."""
    status = Path("/proc/self/status")
    if status.exists():
        kibibytes, _unit = _proc_field(status, "VmHWM").split()
        return 1024 * int(kibibytes)
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _proc_field(file: Path, name: str) -> str:
    """The value of the first line that reads `name: value`, or nothing."""
    for line in file.read_text().splitlines():
        key, _, value = line.partition(":")
        if key.strip() == name:
            return value.strip()
    return ""


def machine() -> str:
    import torch

    info = Path("/proc/cpuinfo")
    cpu = _proc_field(info, "model name") if info.exists() else platform.processor()
    gpu = f"{torch.cuda.get_device_name()}, " if torch.cuda.is_available() else ""
    libraries = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers"))
    return f"{gpu}{os.cpu_count()} cores of {cpu} ({torch.backends.cpu.get_cpu_capability()}), {libraries}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |")
    print(flush=True)
