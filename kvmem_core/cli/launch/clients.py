"""The settings that point each coding agent at kvmem, for one run.

Each gets the true context length, needs no sign-in, and sends its side tasks, such as titles and
summaries, to the same model. Its usage reports and update checks are off.
"""

import json
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvmem_core.cli.launch.servers import Endpoint
from kvmem_core.errors import InvalidRequestError

# The key goes by the environment, since other users can read a command line.
_KEY = "KVMEM_LAUNCH_KEY"
_PATIENCE_MS = 3_600_000  # a first prompt of 15,000 tokens takes minutes on a CPU
_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")


@dataclass(frozen=True)
class Settings:
    """`files` has the text of each file to write before the run."""

    arguments: list[str] = field(default_factory=list)
    environment: dict[str, str] = field(default_factory=dict)
    files: dict[Path, str] = field(default_factory=dict)


MakeSettings = Callable[[Endpoint, Path], Settings]  # the path is a folder for its files


def _codex(endpoint: Endpoint, folder: Path) -> Settings:
    config = {
        "model": endpoint.model,
        "review_model": endpoint.model,
        "model_context_window": endpoint.context,
        "model_provider": "kvmem",
        "model_providers.kvmem.name": "kvmem",
        "model_providers.kvmem.base_url": f"{endpoint.url}/v1",
        "model_providers.kvmem.wire_api": "responses",
        "model_providers.kvmem.env_key": _KEY,
        "model_providers.kvmem.stream_idle_timeout_ms": _PATIENCE_MS,
        "web_search": "disabled",
        "analytics.enabled": False,
        "feedback.enabled": False,
        "check_for_update_on_startup": False,
    }
    arguments = []
    for name, value in config.items():
        arguments += ["-c", f"{name}={json.dumps(value, ensure_ascii=False)}"]  # also valid TOML
    return Settings(arguments, {_KEY: endpoint.key})


def _claude(endpoint: Endpoint, folder: Path) -> Settings:
    models = [f"ANTHROPIC_DEFAULT_{size}_MODEL" for size in ("FABLE", "OPUS", "SONNET", "HAIKU")]
    models += ["ANTHROPIC_MODEL", "ANTHROPIC_SMALL_FAST_MODEL", "CLAUDE_CODE_SUBAGENT_MODEL"]
    clouds = ("BEDROCK", "VERTEX", "FOUNDRY", "MANTLE", "ANTHROPIC_AWS", "GATEWAY")
    environment = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.key,
        "ANTHROPIC_API_KEY": "",
        **dict.fromkeys(models, endpoint.model),
        **{f"CLAUDE_CODE_USE_{cloud}": "" for cloud in clouds},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_output),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "API_TIMEOUT_MS": str(_PATIENCE_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(_PATIENCE_MS),
    }
    settings = {
        "env": environment,  # the `env` of the user's own settings would beat the process's
        "permissions": {"deny": ["WebSearch"]},  # it is a hosted tool
        "disableAutoMode": "disable",  # in which the local model would approve its own commands
        "skipWebFetchPreflight": True,  # or each address is first sent to Anthropic
    }
    path = folder / "claude.json"
    return Settings(["--settings", str(path)], environment, {path: _pretty(settings)})


def _opencode(endpoint: Endpoint, folder: Path) -> Settings:
    limit = {"context": endpoint.context, "output": endpoint.max_output}
    provider = {
        "name": "kvmem",
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{endpoint.url}/v1", "apiKey": f"{{env:{_KEY}}}", "timeout": False},
        "models": {endpoint.model: {"name": endpoint.model, "limit": limit}},
    }
    config = {
        "provider": {"kvmem": provider},
        "enabled_providers": ["kvmem"],
        "model": f"kvmem/{endpoint.model}",
        "small_model": f"kvmem/{endpoint.model}",
        "share": "disabled",
        "autoupdate": False,
    }
    environment = {
        "OPENCODE_CONFIG_CONTENT": json.dumps(config),
        "OPENCODE_DISABLE_MODELS_FETCH": "1",
        _KEY: endpoint.key,
    }
    return Settings([], environment)


def _qwen(endpoint: Endpoint, folder: Path) -> Settings:
    """Only the machine's settings file beats the user's, so a copy of it takes our settings."""
    model = {
        "id": endpoint.model,
        "baseUrl": f"{endpoint.url}/v1",
        "envKey": _KEY,
        "generationConfig": {"contextWindowSize": endpoint.context, "timeout": _PATIENCE_MS},
    }
    ours = {
        "modelProviders": {"openai": [model]},
        "fastModel": endpoint.model,
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False},
    }
    mac = sys.platform == "darwin"
    home = "/Library/Application Support/QwenCode" if mac else "/etc/qwen-code"
    original = Path(os.environ.get("QWEN_CODE_SYSTEM_SETTINGS_PATH") or f"{home}/settings.json")
    settings = _read_object(original)
    for name, value in ours.items():
        settings[name] = settings.get(name, {}) | value if isinstance(value, dict) else value
    path = folder / "qwen.json"
    defaults = os.environ.get("QWEN_CODE_SYSTEM_DEFAULTS_PATH")
    environment = {
        "QWEN_CODE_SYSTEM_SETTINGS_PATH": str(path),
        "QWEN_CODE_SYSTEM_DEFAULTS_PATH": defaults or str(original.parent / "system-defaults.json"),
        "QWEN_CODE_MAX_OUTPUT_TOKENS": str(endpoint.max_output),
        _KEY: endpoint.key,
    }
    if endpoint.is_local:  # it ignores NO_PROXY
        settings["proxy"] = ""
        environment |= {name: "" for name in _PROXIES if os.environ.get(name)}
    arguments = ["--auth-type", "openai", "--model", endpoint.model]
    return Settings(arguments, environment, {path: _pretty(settings)})


def _pi(endpoint: Endpoint, folder: Path) -> Settings:
    model = {
        "id": endpoint.model,
        "name": endpoint.model,
        "reasoning": False,
        "input": ["text"],
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        "contextWindow": endpoint.context,
        "maxTokens": endpoint.max_output,
    }
    provider = {
        "baseUrl": f"{endpoint.url}/v1",
        "apiKey": _KEY,
        "api": "openai-completions",
        "models": [model],
    }
    path = folder / "pi.js"
    extension = f'export default (pi) => pi.registerProvider("kvmem", {_pretty(provider)});'
    arguments = ["--extension", str(path), "--provider", "kvmem", "--model", endpoint.model]
    environment = {_KEY: endpoint.key, "PI_SKIP_VERSION_CHECK": "1", "PI_TELEMETRY": "0"}
    return Settings(arguments, environment, {path: extension})


def _pretty(value: Any) -> str:
    return json.dumps(value, indent=2)


def _read_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text("utf-8-sig")))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, TypeError) as error:
        raise InvalidRequestError(f"cannot read {path} as a JSON object: {error}") from error


@dataclass(frozen=True)
class CodingAgent:
    package: str  # on npm
    needs_tokens: int  # its first prompt, rounded up
    settings: MakeSettings


# By the name of its command.
CLIENTS = {
    "codex": CodingAgent("@openai/codex", 12_000, _codex),
    "claude": CodingAgent("@anthropic-ai/claude-code", 20_000, _claude),
    "opencode": CodingAgent("opencode-ai", 10_000, _opencode),
    "qwen": CodingAgent("@qwen-code/qwen-code", 20_000, _qwen),
    "pi": CodingAgent("@mariozechner/pi-coding-agent", 3_000, _pi),
}
