"""Moved to `kvmem_core.chat.prompt.messages`."""

from kvmem_core.chat.prompt.messages import clean_messages

__all__ = ["clean_messages"]
