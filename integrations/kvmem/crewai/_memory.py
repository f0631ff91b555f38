"""Keeps CrewAI's memory local where the user chose no embedder, or no LLM, for it.

CrewAI's defaults for both are OpenAI's, and it has no hook to change them.
"""

import logging
from pathlib import Path
from typing import Any

import numpy as np
from crewai import Crew, Memory
from crewai.memory.storage.factory import resolve_memory_storage
from crewai.memory.unified_memory import _non_streaming_analysis_llm

import kvmem
from kvmem.crewai._embedder import LocalEmbeddings
from kvmem.crewai._llm import KVMemLLM, latest_llm
from kvmem.crewai._owner import current_owner, kvmem_llm_of, runs_elsewhere

log = logging.getLogger("kvmem")

_DEFAULT_LLM = Memory.model_fields["llm"].default
_DEFAULT_TABLE = "memories"
# Keys in a memory's private attributes, which CrewAI carries into its copies.
_HOSTED = "_kvmem_hosted"  # built by a crew or an agent that does not use kvmem
_EMBEDDINGS = "_kvmem_embeddings"
_USERS_STORAGE = "_kvmem_users_storage"

_crewai_post_init = Memory.model_post_init
_crewai_llm: Any = vars(Memory)["_llm"].fget
_crewai_embedder: Any = vars(Memory)["_embedder"].fget
_crewai_memory_llm = Crew._memory_llm


def keep_memory_local() -> None:
    Memory.model_post_init = _post_init  # type: ignore[method-assign, assignment]
    Memory._llm = property(_llm)  # type: ignore[method-assign, assignment]
    Memory._embedder = property(_embedder)  # type: ignore[method-assign, assignment]
    Crew._memory_llm = _memory_llm  # type: ignore[method-assign, assignment]


def check_memory(memory: Any) -> None:
    """Raise now whatever the memory's first use would. A running crew only logs such errors."""
    memory = getattr(memory, "_memory", memory)  # a scope or a slice is a view of a memory
    if not isinstance(memory, Memory):
        return
    if memory.embedder is None:
        _embedder(memory)
    if _llm_is_default(memory):
        _llm(memory)


def _post_init(memory: Memory, context: Any) -> None:
    hosted = runs_elsewhere(current_owner()) and not isinstance(memory.llm, KVMemLLM)
    if hosted or memory.embedder is not None:
        _crewai_post_init(memory, context)
        _private(memory)[_HOSTED] = hosted
        return
    embeddings = LocalEmbeddings()
    given = memory.storage
    storage = resolve_memory_storage(given) if isinstance(given, str) else given
    is_lancedb = storage is None and given != "qdrant-edge"
    if is_lancedb:
        storage = _own_table(None if given == "lancedb" else str(given), embeddings.tag)
    # CrewAI opens whatever the field names. A checkpoint must still get the user's value.
    vars(memory)["storage"] = given if storage is None else storage
    _crewai_post_init(memory, context)
    vars(memory)["storage"] = given
    _private(memory).update({_EMBEDDINGS: embeddings, _USERS_STORAGE: not is_lancedb})


def _own_table(path: str | None, tag: str) -> Any:
    """Open a table beside CrewAI's own, which may hold another embedder's vectors."""
    from crewai.memory.storage.lancedb_storage import LanceDBStorage  # slow to import

    return LanceDBStorage(path, table_name=f"{_DEFAULT_TABLE}_{tag}")


def _embedder(memory: Memory) -> Any:
    private = _private(memory)
    embeddings = private.get(_EMBEDDINGS)
    if memory.embedder is None and embeddings is None:
        _refuse_hosted_embedder(private)
    elif embeddings and memory._embedder_instance is None and not isinstance(memory.embedder, dict):
        embeddings.load()
        if private[_USERS_STORAGE]:
            _require_same_embedder(memory._storage, embeddings)
        else:
            _report_older_table(memory._storage)
        memory._embedder_instance = embeddings
    return _crewai_embedder(memory)


def _refuse_hosted_embedder(private: dict[str, Any]) -> None:
    """Raise if a memory that is open on CrewAI's own table now works for kvmem."""
    owner = current_owner()
    if _HOSTED not in private and runs_elsewhere(owner):
        private[_HOSTED] = True  # its saves run on another thread, which shows no owner
    if _HOSTED not in private:
        raise kvmem.InvalidRequestError(
            "this memory would send its text to OpenAI, because it was built before kvmem.crewai "
            "was imported. Import that first"
        )
    if kvmem_llm_of(owner):
        raise kvmem.InvalidRequestError(
            "this memory would send its text to OpenAI, because it was built for an agent on "
            "another LLM. Give the agent its KVMemLLM when you build it"
        )


def _require_same_embedder(storage: Any, embeddings: LocalEmbeddings) -> None:
    """Embed a stored record again. Two models can have one size, so only the vector tells."""
    for record in storage.list_records(limit=1):
        stored = np.asarray(record.embedding if record.embedding is not None else [], float)
        ours = embeddings([record.content])[0]
        if stored.shape != ours.shape or stored @ ours < 0.99 * np.linalg.norm(stored):
            raise kvmem.InvalidRequestError(
                f"this memory's storage was not filled by {embeddings.model}, which is kvmem's "
                "default embedder. Give the memory the embedder= that filled it, or a new storage"
            )


def _report_older_table(storage: Any) -> None:
    older = Path(storage._path, f"{_DEFAULT_TABLE}.lance")
    if storage._table is None and older.exists():
        log.warning(
            "This memory starts empty, with local embeddings. The memories in %s stay as they "
            "are: to use them, give the crew or the memory the embedder= that stored them.",
            older,
        )


def _llm(memory: Memory) -> Any:
    if not _llm_is_default(memory) or isinstance(memory._llm_instance, KVMemLLM):
        return _crewai_llm(memory)
    owner = current_owner()
    hosted = _private(memory).get(_HOSTED)
    local = kvmem_llm_of(owner) or (None if hosted else latest_llm())
    if local:
        memory._llm_instance = _non_streaming_analysis_llm(local)
    elif memory._llm_instance is None and not hosted and not runs_elsewhere(owner):
        raise kvmem.InvalidRequestError(
            "this memory has no LLM, and CrewAI's default would send its text to OpenAI. "
            "Build a KVMemLLM before you use it, or choose one with Memory(llm=...)"
        )
    return _crewai_llm(memory)


def _llm_is_default(memory: Memory) -> bool:
    """Whether the user chose no LLM. A checkpoint spells out every field, the defaults too."""
    given = memory.model_fields_set
    return memory.llm == _DEFAULT_LLM and ("llm" not in given or "memory_kind" in given)


def _memory_llm(crew: Crew) -> Any:
    """CrewAI takes the first agent's LLM, which in a mixed crew may be a hosted one."""
    return crew.chat_llm or kvmem_llm_of(crew) or _crewai_memory_llm(crew)


def _private(memory: Memory) -> dict[str, Any]:
    return memory.__pydantic_private__ or {}
