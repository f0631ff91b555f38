"""`kvmem bench`: this machine's own figures, beside stock mlx-lm's."""

import functools
import platform
from importlib.metadata import version
from typing import Any

import click

from kvmem_core.cli.common import default_model, json_option, report
from kvmem_core.cli.text import built_in_text
from kvmem_core.config import Config


@click.command()
@click.argument("model", required=False)
@click.option("--kernels", metavar="NAME", help="Time these kernels, not the default ones.")
@click.option("--kv-bits", metavar="VALUE", help="4, 8, or 16 for no quantization.")
@click.option("--cache-dir", metavar="VALUE", help="A folder on the disk to be timed.")
@json_option
def bench(model: str | None, as_json: bool, cache_dir: str | None, **options: Any) -> None:
    """Time a model (default: the demo's) beside stock mlx-lm, in a few minutes.

    It prints a table to paste, sends nothing anywhere, and leaves your agents alone.
    """
    from kvmem_core.bench.quick import compare
    from kvmem_core.bench.report import compared, machine, table

    model = model or default_model()
    # Not the system's temporary folder, which is often in memory.
    parent = Config.parse({"cache_dir": cache_dir, **options}).cache_dir
    tell = functools.partial(click.echo, err=True)
    kernels, results = compare(model, built_in_text(), parent, options, tell)
    found = machine() | {"system": platform.platform(terse=True), "kvmem": version("kvmem")}
    versions = ", ".join(f"{name} {found[name]}" for name in ("kvmem", "mlx", "mlx-lm"))
    if "mlx-lm" in results:
        note = "Medians and ranges, with drafts off. mlx-lm's figures end with kvmem's gain."
    else:
        note = "Medians and ranges, with drafts off. Stock mlx-lm is too slow here to be timed."
    report(
        as_json,
        found | {"model": model, "kernels": kernels, "results": results},
        f"{model} on {found['device']} ({found['cores']} cores, {found['system']})",
        f"Kernels: {kernels}. {versions}.",
        "",
        *table(compared(results)).splitlines(),
        "",
        note,
    )
