"""Keeps CrewAI's knowledge local where the user chose no embedder.

It then uses the process's RAG config, whose default embeds at OpenAI.
"""

from typing import Any

from crewai.knowledge.storage.knowledge_storage import KnowledgeStorage, _build_rag_config
from crewai.rag.config import utils as rag
from crewai.rag.factory import create_client

from kvmem.crewai._embedder import LocalEmbeddings
from kvmem.crewai._owner import current_owner, runs_elsewhere

_crewai_default_embedder = rag.default_embedding_function
_crewai_get_client = KnowledgeStorage._get_client


def keep_knowledge_local() -> None:
    rag.default_embedding_function = LocalEmbeddings
    KnowledgeStorage._get_client = _get_client  # type: ignore[method-assign, assignment]


def check_knowledge(knowledge: Any) -> None:
    """Raise if the local embedder cannot load. A crew would go on without its knowledge."""
    storage = getattr(knowledge, "storage", None)
    if isinstance(storage, KnowledgeStorage) and not storage.embedder:
        _get_client(storage)


def _get_client(storage: KnowledgeStorage) -> Any:
    config = rag.get_active_rag_config()
    if storage._client or _user_chose_embedder(config):
        return _crewai_get_client(storage)
    if runs_elsewhere(current_owner()):
        if config is None or isinstance(_embedder_of(config), LocalEmbeddings):
            return create_client(_build_rag_config("qdrant", _crewai_default_embedder()))
        return _crewai_get_client(storage)
    embeddings = LocalEmbeddings()
    embeddings.load()
    # The store may have a collection of this name, with another embedder's vectors.
    name = storage.collection_name or ""
    if not name.startswith(embeddings.tag):
        storage.collection_name = f"{embeddings.tag}_{name}".rstrip("_")
    storage._client = create_client(_build_rag_config(rag.get_rag_provider(), embeddings, config))
    return storage._client


def _user_chose_embedder(config: Any) -> bool:
    if config is None:
        return False
    embedder = _embedder_of(config)
    # `ChromaDBConfig()` chooses a store, and fills in this embedder by itself.
    is_chroma_default = (
        type(embedder).__module__.startswith("chromadb.")
        and getattr(embedder, "model_name", None) == "text-embedding-3-small"
        and not getattr(embedder, "api_base", None)
    )
    return not is_chroma_default and not isinstance(embedder, LocalEmbeddings)


def _embedder_of(config: Any) -> Any:
    function = config.embedding_function
    return getattr(function, "_embedding_function", function)  # Qdrant's is wrapped
