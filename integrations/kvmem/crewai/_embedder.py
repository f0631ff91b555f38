"""Local embeddings for CrewAI's memory and knowledge."""

import hashlib
import os
from typing import Any

from crewai.rag.core.types import Documents, Embeddings
from crewai.rag.embeddings.providers.custom.embedding_callable import CustomEmbeddingFunction

import kvmem


class LocalEmbeddings(CustomEmbeddingFunction):
    """An embedding function for CrewAI. The model is loaded on first use."""

    def __init__(self, model: str | os.PathLike[str] | None = None) -> None:
        self.model = kvmem.Embedder.resolve(model)
        self._embedder: kvmem.Embedder | None = None

    def load(self) -> kvmem.Embedder:
        """Load the model now. CrewAI would hide an error in the middle of its own work."""
        self._embedder = self._embedder or kvmem.Embedder(self.model)
        return self._embedder

    @property
    def tag(self) -> str:
        """A name for this model's indexes, so that they hold no other model's vectors."""
        return "kvmem_" + hashlib.sha256(self.model.encode()).hexdigest()[:8]

    def __call__(self, input: Documents) -> Embeddings:
        return list(self.load().embed(input))

    # Chroma asks these of an embedding function. It stores no config for a legacy one.

    def name(self) -> str:
        return self.tag

    def is_legacy(self) -> bool:
        return True


def local_embedder(model: str | os.PathLike[str] | None = None) -> Any:
    """Return an `embedder=` for a `Crew`, an `Agent`, a `Memory` or a `Knowledge`.

    `model` is as for `kvmem.Embedder`. A crew on kvmem needs this only to choose the model.
    """
    # Loaded here, since a crew that cannot embed its knowledge silently goes on without it.
    embedder = kvmem.Embedder(model)

    # CrewAI drops all of a custom provider's config but the class, so the class holds the model.
    class ChosenEmbeddings(CustomEmbeddingFunction):
        def __call__(self, input: Documents) -> Embeddings:
            return list(embedder.embed(input))

    return {"provider": "custom", "config": {"embedding_callable": ChosenEmbeddings}}
