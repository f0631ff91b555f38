"""kvmem as a chat client for Microsoft Agent Framework."""

from kvmem._adapter import needs_extra

with needs_extra("agent-framework"):
    from kvmem.agent_framework._client import KVMemChatClient

__all__ = ["KVMemChatClient"]
