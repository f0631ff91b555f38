"""A local LLM backend for agent frameworks, with a persistent 4-bit KV cache for each agent."""

from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING

from kvmem_core.embeddings import Embedder
from kvmem_core.engine.engine import Engine
from kvmem_core.engine.handle import Handle
from kvmem_core.errors import (
    CapacityError,
    ContextLengthError,
    EngineClosedError,
    InvalidRequestError,
    KVMemError,
    RequestTimeoutError,
    StorageError,
    UnsupportedModelError,
)
from kvmem_core.images import image_block
from kvmem_core.types import (
    AgentInfo,
    Chunk,
    InvalidToolCall,
    Reply,
    TokenLogprob,
    ToolCall,
    ToolCallDelta,
)

if TYPE_CHECKING:
    from kvmem_core.client.client import Client
else:

    def __getattr__(name: str) -> type:
        """httpx would double the time that `import kvmem` takes."""
        if name != "Client":
            raise AttributeError(f"module 'kvmem' has no attribute {name!r}")
        from kvmem_core.client.client import Client

        return Client


try:
    __version__ = version("kvmem")
except PackageNotFoundError:  # run from a checkout
    __version__ = "0"

__all__ = [
    "AgentInfo",
    "CapacityError",
    "Chunk",
    "Client",
    "ContextLengthError",
    "Embedder",
    "Engine",
    "EngineClosedError",
    "Handle",
    "InvalidRequestError",
    "InvalidToolCall",
    "KVMemError",
    "Reply",
    "RequestTimeoutError",
    "StorageError",
    "TokenLogprob",
    "ToolCall",
    "ToolCallDelta",
    "UnsupportedModelError",
    "image_block",
]
