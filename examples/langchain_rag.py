"""Retrieval-augmented answers in LangChain, with the embeddings and the model on this machine.

    python examples/langchain_rag.py [MODEL]

It needs the extras `langchain` and `embeddings`.
"""

import sys

from langchain_core.prompts import ChatPromptTemplate
from langchain_core.vectorstores import InMemoryVectorStore

from kvmem.langchain import ChatKVMem, KVMemEmbeddings

MODEL = sys.argv[1] if len(sys.argv) > 1 else "ibm-granite/granite-4.0-350m"
HANDBOOK = [
    "Parcels leave on weekdays and take three days.",
    "Anything unused may be returned within thirty days.",
    "The workshop repairs every bicycle that we sold, free for a year.",
    "The shop opens at nine and closes at six.",
]
# What is retrieved differs for each question, so it comes last: the cache reuses all before it.
PROMPT = ChatPromptTemplate(
    [
        ("system", "You are the clerk of a bicycle shop. Answer in one sentence, from the note."),
        ("user", "Note: {note}\n\nQuestion: {question}"),
    ]
)


def main() -> None:
    store = InMemoryVectorStore.from_texts(HANDBOOK, KVMemEmbeddings())
    clerk = PROMPT | ChatKVMem(model=MODEL, agent="rag-clerk", max_tokens=40, temperature=0)
    for question in ("How long does delivery take?", "Who fixes my broken bike?"):
        [note] = store.similarity_search(question, k=1)
        reply = clerk.invoke({"note": note.page_content, "question": question})
        print(f"{question}\n  found: {note.page_content}\n  {reply.text}")


if __name__ == "__main__":
    main()
