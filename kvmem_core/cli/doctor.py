"""`kvmem doctor`: what this machine runs, and what a model's cache costs on it."""

import dataclasses
import shutil
import subprocess
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
import numpy as np

from kvmem_core.cache.spec import PAGE, CacheSpec
from kvmem_core.cli.common import default_model, engine_options, json_option, print_table, report
from kvmem_core.cli.text import built_in_text, read_text
from kvmem_core.config import Config, format_size

if TYPE_CHECKING:
    from kvmem_core.model.model import Model

_BITS = (4, 8, 16)
_LENGTHS = (4096, 8192, 16384, 32768)
_SMALL_KL = 0.02  # about 2% of perplexity
_CUDA_FIX = 'pip uninstall -y mlx-cpu && pip install --force-reinstall "mlx[cuda13]=={}"'


@click.command()
@click.argument("model", required=False)
@click.option("--text", type=click.Path(path_type=Path), help="Measure the loss on this file.")
@click.option("--encoding", help="That file's encoding. Default: UTF-8.")
@click.option("--tokens", type=click.IntRange(4 * PAGE), default=1024, show_default=True)
@engine_options
@json_option
def doctor(
    model: str | None,
    text: Path | None,
    encoding: str | None,
    tokens: int,
    as_json: bool,
    **options: Any,
) -> None:
    """Check this machine and a model (default: the demo's), and measure the cache's loss."""
    from kvmem_core.backends import device
    from kvmem_core.backends.select import backend_name
    from kvmem_core.chat.format import ChatFormat
    from kvmem_core.engine.quality import measure
    from kvmem_core.model.model import Model

    config = Config.parse(options)
    sample = read_text(text, encoding) if text else built_in_text()
    found: dict[str, Any] = {
        "versions": {name: version(name) for name in ("kvmem", "mlx", "mlx-lm")},
        "device": device.kind(),
        "kernels": backend_name(config.kernels),
    }
    found["warnings"] = _idle_gpu() if found["device"] == "cpu" else []
    if not as_json:
        versions = ", ".join(f"{name} {number}" for name, number in found["versions"].items())
        machine = f"Device:   {found['device']}, with the {found['kernels']} kernels"
        report(False, None, f"Versions: {versions}", machine, *found["warnings"])

    loaded = Model(model or default_model(), config, lambda key, compute: compute())
    ids = loaded.tokenizer.encode(sample[: 16 * tokens])[: min(tokens, loaded.context_length)]
    if len(ids) < 4 * PAGE:
        raise click.ClickException(f"measuring the loss takes {4 * PAGE} tokens of text at least")
    found |= _describe(loaded)
    found["builtin_format"] = ChatFormat(loaded.tokenizer, loaded.vocab_size).builtin_parts
    losses = measure(loaded, [np.array(ids, np.int32)], _BITS)
    for bits, cache in found["kv_bits"].items():
        cache |= dataclasses.asdict(losses[bits])
    found |= {"tokens_measured": len(ids), "advice": _advice(losses[4].kl, losses[8].kl)}
    if as_json:
        report(True, found)
    else:
        _print(found)


def _idle_gpu() -> list[str]:
    if not (tool := shutil.which("nvidia-smi")):
        return []
    try:
        cards = subprocess.run([tool, "-L"], capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return []
    if not cards.startswith("GPU"):
        return []
    card = cards.partition(" (UUID")[0]
    return [f"{card} is unused. To use it, run: {_CUDA_FIX.format(version('mlx'))}"]


def _describe(model: "Model") -> dict[str, Any]:
    budget = model.share.budget
    specs = {bits: model.spec(bits) for bits in _BITS}
    lengths = [n for n in _LENGTHS if n <= model.context_length] or [model.context_length]
    return {
        "model": model.name,
        "architecture": model.weights.settings["model_type"],
        "weight_bytes": model.weights.nbytes,
        "context_length": model.context_length,
        "sees": not model.sight.obstacle,
        "images": model.sight.obstacle or "the model sees them",
        "path": "fast" if model.route.paged_decode else "slow: agents decode one at a time",
        "slow": model.slow_paths(),
        "layers": _layers(specs[16]),
        "trials": [dataclasses.asdict(verdict) for verdict in model.backend.verdicts()],
        "memory_budget": budget,
        "kv_bits": {
            bits: {
                "bytes_per_token": sum(
                    (g.exact_bytes if bits == 16 else g.packed_bytes) // PAGE for g in spec.groups
                ),
                "agents": {n: budget // spec.bytes_at(n - 1) for n in lengths},
            }
            for bits, spec in specs.items()
        },
    }


def _layers(spec: CacheSpec) -> list[str]:
    lines = []
    for group in spec.groups:
        kind = f"sliding window of {group.window}" if group.window else "full"
        shape = f"{group.kv_heads} heads, keys of {group.key_dim}, values of {group.value_dim}"
        if group.latent:
            kind = f"{kind} latent"
            shape = f"one vector of {group.key_dim}"
        lines.append(f"{group.layers} x {kind} attention ({shape})")
    if spec.state:
        lines.append(f"recurrent layers ({format_size(spec.state_bytes)} a checkpoint)")
    return lines


def _advice(four: float, eight: float) -> str:
    if four <= _SMALL_KL:
        return f"Keep kv_bits=4: its KL is under {_SMALL_KL}."
    if eight <= _SMALL_KL:
        return f"Use kv_bits=8 where accuracy matters: at 4 bits the KL is over {_SMALL_KL}."
    return f"Use kv_bits=16: even at 8 bits the KL is over {_SMALL_KL}."


def _trial(trial: dict[str, Any]) -> list[str]:
    why = f". Not the Metal kernels, because {trial['problem']}" if trial["problem"] else ""
    times = [
        f"  {name}: {alone * 1e6:.0f} us a layer for one agent, {batch * 1e6:.0f} us for eight"
        for name, (alone, batch) in trial["seconds"].items()
    ]
    choice = ", and for a batch ".join(dict.fromkeys([trial["alone"], trial["choice"]]))
    return [f"{trial['shape']}: {choice}{why}", *times, f"  kept in {trial['file']}"]


def _format(builtin: tuple[str, ...]) -> str:
    if not builtin:
        return "the model's own chat template"
    return f"the built-in format supplies what the template lacks: {', '.join(builtin)}"


def _print(found: dict[str, Any]) -> None:
    weights = format_size(found["weight_bytes"])
    report(
        False,
        None,
        f"Model:    {found['model']} ({found['architecture']}, {weights} of weights)",
        f"Context:  {found['context_length']} tokens",
        f"Images:   {found['images']}",
        f"Path:     {found['path']}",
        *(f"Layers:   {line}" for line in found["layers"]),
        *(f"Slow:     {line}" for line in found["slow"]),
        *(f"Trial:    {line}" for trial in found["trials"] for line in _trial(trial)),
        f"Format:   {_format(found['builtin_format'])}",
        f"Memory:   {format_size(found['memory_budget'])} for caches",
        "",
    )
    print_table(
        [
            {"kv_bits": bits, "Bytes a token": cache["bytes_per_token"]}
            | {f"Agents at {n // 1024}K": count for n, count in cache["agents"].items()}
            | {"KL": f"{cache['kl']:.5f}", "Perplexity": f"{cache['perplexity']:.2f}"}
            for bits, cache in found["kv_bits"].items()
        ]
    )
    report(False, None, "", f"Measured on {found['tokens_measured']} tokens. {found['advice']}")
