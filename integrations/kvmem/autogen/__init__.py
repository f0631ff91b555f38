"""kvmem as an AutoGen model client."""

from kvmem._adapter import needs_extra

with needs_extra("autogen"):
    from kvmem.autogen._client import KVMemChatCompletionClient

__all__ = ["KVMemChatCompletionClient"]
