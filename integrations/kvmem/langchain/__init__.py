"""kvmem as a LangChain chat model, with a cache for each agent of a LangGraph graph."""

from kvmem._adapter import needs_extra

with needs_extra("langchain"):
    from kvmem.langchain._embeddings import KVMemEmbeddings
    from kvmem.langchain._model import ChatKVMem

__all__ = ["ChatKVMem", "KVMemEmbeddings"]
