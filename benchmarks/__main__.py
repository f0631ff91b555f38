"""Every benchmark in one run, sized for this machine, with JSON, a report and plots.

    python -m benchmarks --text FILE --out FOLDER [--model M] [--only speed quality]
        [--llama-server PATH --gguf F16.gguf --gguf-q8 Q8_0.gguf]

Each part is a module that also runs alone, with options of its own.
"""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

from benchmarks import plots
from benchmarks.common import arguments
from kvmem_core.backends import device
from kvmem_core.bench.report import table

_ANYWHERE = {
    "footprint": "footprint",
    "quality": "quality",
    "quality-8k": "quality --window 8192 --windows 1",
    "recall": "recall",
}
_CPU = {
    # Stock mlx-lm takes minutes for each thousand tokens here, so it gets a short part of its own.
    "stock": "speed --cold 256 --decode 256 --tokens 16 --repeats 2",
    "speed": "speed --only kvmem --cold 1024 2048 4096 --resume 1024 2048 4096"
    " --decode 2048 2048:sampled 2048:tools 8x2048 --tokens 32 --repeats 3",
    "turns": "speed --only kvmem --cold 2048 --resume 2048 --turn 2048 --repeats 3",
    "agents": "speed --only kvmem --decode 256 2x256 4x256 8x256 16x256 32x256 --tokens 32"
    " --repeats 3",
    "load": "load --context 256 --long 2048",
    "restart": "restart --only kvmem",
    "prefetch": "prefetch --tokens 2048",
    "ablations": "ablations --tokens 256",
    "workloads": "workloads --tokens 640 --repeats 1",
}
# Lengths are a quarter of these on a Mac, whose memory also holds mlx-lm's 16-bit batch.
_GPU = {
    "speed": "speed --cold 1024 {4} {16} {32} --resume 1024 {4} {16} {32}"
    " --decode {1}..{16} {4} {4}:sampled {4}:tools {32}",
    "turns": "speed --cold {32} --resume {32} --turn {32} --repeats 3",
    "agents": "speed --decode {1} 2x{1} 4x{1} 8x{1} 16x{1} 32x{1}",
    "load": "load --context {2} --long {32}",
    "capacity": "capacity --tokens {8} --budget {32}MiB",
    "restart": "restart --tokens {4}",
    "prefetch": "prefetch --tokens {16}",
    "ablations": "ablations --tokens {4}",
    "workloads": "workloads --tokens {16}",
}


def parts() -> dict[str, str]:
    if device.kind() == "cpu":
        return _CPU | _ANYWHERE
    unit = 1024 if device.kind() == "cuda" else 256
    sizes = [n * unit for n in range(33)]
    return {name: command.format(*sizes) for name, command in _GPU.items()} | _ANYWHERE


def main() -> None:
    parser = arguments(__doc__, json=False)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--only", choices=parts(), nargs="*", default=list(parts()))
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-options", default=f"-t {os.cpu_count()} -fa on")
    parser.add_argument("--gguf", help="the same model with F16 weights")
    parser.add_argument("--gguf-q8", help="and with Q8_0 weights, which get a q4_0 cache")
    args = parser.parse_args()
    peers = [
        f"--llama-cpp=llama.cpp {label}={shlex.join([args.llama_server, '-m', file])} "
        f"{args.llama_options} {more}"
        for label, file, more in [
            ("F16", args.gguf, ""),
            ("Q8_0", args.gguf_q8, "-fa on -ctk q4_0 -ctv q4_0"),
        ]
        if file
    ]
    args.out.mkdir(parents=True, exist_ok=True)
    report, failed = [], []
    for name in args.only:
        module, *options = parts()[name].split()
        result = args.out / f"{name}.json"
        options += ["--model", args.model, "--text", str(args.text)]
        options += peers if module == "speed" and name != "stock" else []
        command = ["-m", f"benchmarks.{module}", *options, "--json", str(result)]
        if subprocess.run([sys.executable, *command], check=False).returncode:
            failed.append(name)
            continue
        run = json.loads(result.read_text())
        report += [f"## {name}", f"`python {shlex.join(command)}`", str(run["machine"])]
        report.append(table(run["table"]))
        if module == "speed":
            plots.draw(result, result.with_suffix(".png"), Path(args.model).name)
            report.append(f"![{name}]({name}.png)")
        (args.out / "report.md").write_text("\n\n".join(report) + "\n", encoding="utf-8")
    if failed:
        raise SystemExit(f"These parts failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
