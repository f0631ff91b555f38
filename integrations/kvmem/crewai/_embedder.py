"""Local embeddings for CrewAI's memory and knowledge."""

import os
from typing import Any

from crewai.rag.core.types import Documents, Embeddings
from crewai.rag.embeddings.providers.custom.embedding_callable import CustomEmbeddingFunction

import kvmem


def local_embedder(model: str | os.PathLike[str] | None = None) -> Any:
    """Return the `embedder=` that keeps the memory and knowledge of a crew on this machine.

    An `Agent`, a `Memory` and a `Knowledge` take it too. `model` is as for `kvmem.Embedder`. It
    needs the extra `embeddings`.
    """
    # Loaded here, since a crew that cannot embed its knowledge goes on without it.
    embedder = kvmem.Embedder(model)

    # CrewAI drops all of a custom provider's config but the class, so the class holds the model.
    class LocalEmbeddings(CustomEmbeddingFunction):
        def __call__(self, input: Documents) -> Embeddings:
            return list(embedder.embed(input))

    return {"provider": "custom", "config": {"embedding_callable": LocalEmbeddings}}
