"""Local embeddings for LangChain's vector stores and LangGraph's memory store."""

import os
from typing import Self

from langchain_core.embeddings import Embeddings

import kvmem


class KVMemEmbeddings(Embeddings):
    """Embeddings computed in this process. They need the extra `embeddings`.

    `model` is as for `kvmem.Embedder`, and defaults to all-MiniLM-L6-v2.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None) -> None:
        self._embedder = kvmem.Embedder(model)
        self.model = self._embedder.model
        self.dimensions = self._embedder.dimensions

    def embed_documents(self, texts: list[str]) -> list[list[float]]:
        """Return a vector of unit length for each text."""
        return self._embedder.embed(texts).tolist()

    def embed_query(self, text: str) -> list[float]:
        """Return the vector with which to search for `text`."""
        return self._embedder.embed([text], query=True)[0].tolist()

    def close(self) -> None:
        """Free the model, unless another embedder uses it. A later call loads it again."""
        self._embedder.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
