"""A program: MODEL FOLDER. It does the parcel task, or goes on with the one saved in FOLDER."""

import json
import sys
from pathlib import Path

from langchain.agents import create_agent
from langchain_core.messages import messages_from_dict, messages_to_dict

from kvmem.langchain import ChatKVMem
from tests import parcels
from tests.langchain.helpers import Recorder, prompt_tokens, reused


def main(model, folder):
    llm = ChatKVMem(model=model, cache_dir=folder, **parcels.OPTIONS)
    tools = [parcels.get_order, parcels.track_parcel]
    agent = create_agent(llm, tools, system_prompt=parcels.SYSTEM, name="clerk")
    saved, recorder = Path(folder, "messages.json"), Recorder()
    messages = [parcels.TASK]
    if saved.exists():
        messages = [*messages_from_dict(json.loads(saved.read_text())), parcels.FOLLOW_UP]
    messages = agent.invoke({"messages": messages}, {"callbacks": [recorder]})["messages"]
    saved.write_text(json.dumps(messages_to_dict(messages)))
    parcels.report(messages[-1].text, [(prompt_tokens(r), reused(r)) for r in recorder.replies])


if __name__ == "__main__":
    main(*sys.argv[1:])
