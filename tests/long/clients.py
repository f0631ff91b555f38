"""Run every recipe of docs/server.md on Granite, with the clients in an environment of their own.

python3 run clients [--venv FOLDER] [RECIPE ...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent.parent
MODEL = "ibm-granite/granite-4.0-350m"
CLIENTS = [
    "agent-framework-openai>=1.18,<2",
    "anthropic>=2.25,<3",
    "litellm>=1.114,<2",
    "openai-agents>=0.28,<1",
    "pydantic-ai-slim[openai]>=2.82,<3",
]


def main():
    sys.path.insert(0, str(ROOT))
    from tests.server import recipes
    from tests.server.running import in_process

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, default=ROOT / ".venv" / "clients")
    parser.add_argument("names", nargs="*", metavar="RECIPE", default=list(recipes.RECIPES))
    arguments = parser.parse_args()
    python, uv = arguments.venv / "bin" / "python", [sys.executable, "-m", "uv", "--quiet"]
    if not python.exists():
        subprocess.run([*uv, "venv", "--python", sys.executable, arguments.venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", python, *CLIENTS], check=True)
    with tempfile.TemporaryDirectory() as folder:
        results = recipes.check(python, arguments.names, MODEL, folder)
        with in_process(MODEL, folder, KVMEM_API_KEY=recipes.KEY) as server:
            command = [python, "-I", Path(__file__).with_name("client_streams.py")]
            subprocess.run(command, env=recipes.environment(server.url), check=True)
    print("| Client | History | Reused after the restart | The next prompt |\n|---|---|---|---|")
    for name, (history, usage) in results.items():
        reused = f"{usage['cached_tokens']} ({usage['cached_tokens'] / history:.1%})"
        print(f"| {name} | {history} | {reused} | {usage['prompt_tokens']} |")


if __name__ == "__main__":
    main()
