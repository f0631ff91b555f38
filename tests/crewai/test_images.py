from types import SimpleNamespace

import pytest
from crewai import Agent, Crew, Task

from kvmem.crewai import KVMemLLM
from tests.vision.pictures import SMOLVLM, noise, saved, sign, user

QUESTION = "What does the text say?"
SETTINGS = {"max_tokens": 12, "temperature": 0, "disk_budget": 0}


def read(llm, png):
    file = SimpleNamespace(content_type="image/png", read=lambda: png)
    return llm.call([{"role": "user", "content": QUESTION, "files": {"sign": file}}])


def test_a_file_reaches_a_model_that_sees(seeing, tiny):
    llm = KVMemLLM(seeing, **SETTINGS)
    assert llm.supports_multimodal() and not KVMemLLM(tiny()).supports_multimodal()
    assert read(llm, saved(noise(1))) == llm.call([user(QUESTION, noise(1))])
    assert read(llm, saved(noise(1))) != read(llm, saved(noise(2)))


def test_a_crew_shows_its_input_files_and_offers_no_tool_for_them(seeing, monkeypatch):
    files = pytest.importorskip("crewai_files")
    llm = KVMemLLM(seeing, **SETTINGS)
    chat = llm.engine.chat
    calls = []

    def recorded(messages, **options):
        calls.append((options.get("tools"), reply := chat(messages, **options)))
        return reply

    monkeypatch.setattr(llm.engine, "chat", recorded)
    agent = Agent(role="Viewer", goal="Look", backstory="Sharp", llm=llm)
    task = Task(description=QUESTION, expected_output="Words", agent=agent)
    image = files.ImageFile(source=saved(noise(1)))
    Crew(agents=[agent], tasks=[task]).kickoff(input_files={"sign": image})
    tools, reply = calls[0]
    assert reply.usage.images == 1 and not tools


@pytest.mark.slow
def test_a_real_model_tells_two_files_apart():
    llm = KVMemLLM(SMOLVLM, **SETTINGS)
    for words in ("HELLO 42", "GATE 17"):
        assert words.lower() in read(llm, saved(sign(words))).lower()
