"""Sampling defaults, and the controls that change a request's prompt or its sampling."""

import datetime
import json
import shutil
from pathlib import Path

import pytest

from kvmem import Engine, InvalidRequestError
from kvmem_core.model.files import sampling_defaults
from tests.tiny import CHATML, VOCABULARY, conversation, text

HELLO = conversation("Be brief.", "hello")


def test_the_models_sampling_defaults_apply_and_the_callers_values_win(tiny, tmp_path):
    folder = Path(shutil.copytree(tiny(), tmp_path / "model"))
    recommended = {"temperature": 1.5, "top_k": 7, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(json.dumps(recommended))
    with Engine(folder, disk_budget=0) as tuned, Engine(tiny(), disk_budget=0) as plain:

        def tokens(engine, **options):
            reply = engine.chat(HELLO, seed=1, max_tokens=24, top_logprobs=0, **options)
            return [step.token_id for step in reply.logprobs]

        assert tokens(tuned, temperature=None) == tokens(plain, **recommended) != tokens(plain)
        assert tokens(tuned, top_k=0) == tokens(plain, **recommended | {"top_k": 0})
        assert tokens(tuned, temperature=0.7, top_k=0, repetition_penalty=1) == tokens(plain)


@pytest.mark.parametrize(
    ("content", "defaults", "warned"),
    [
        (b'\xef\xbb\xbf{"top_p": 0.9,\r\n "max_new_tokens": 5}', {"top_p": 0.9}, False),
        (b'{"do_sample": false, "temperature": 0.6}', {"temperature": 0}, False),
        (b'{"top_k": -1, "min_p": null}', {}, False),
        (b'{"top_k": "many", "temperature": 1}', {"temperature": 1}, True),
        (b'{"top_k": 2', {}, True),
        (b"7", {}, True),
    ],
)
def test_reading_generation_config(tmp_path, caplog, content, defaults, warned):
    (tmp_path / "generation_config.json").write_bytes(content)
    assert sampling_defaults(tmp_path) == defaults
    assert ("generation_config.json is ignored" in caplog.text) == warned


def test_logit_bias(saying):
    with Engine(saying("Hello", " there"), disk_budget=0) as engine:

        def chat(**options):
            return engine.chat(HELLO, temperature=0, max_tokens=2, top_logprobs=0, **options)

        hello, there = (step.token_id for step in chat().logprobs)
        assert chat(logit_bias={str(there): 100}).text == " there there"
        assert chat(logit_bias={hello: -100}).logprobs[0].token_id != hello
        with pytest.raises(InvalidRequestError, match=f"logit_bias names the token {VOCABULARY}"):
            chat(logit_bias={VOCABULARY: 1})


def test_repetition_penalty_covers_the_prompt(tiny):
    letters = "".join(map(chr, range(ord("!"), ord("~") + 1)))  # the ids from 0 on
    with Engine(tiny(), disk_budget=0) as engine:

        def ids(**options):
            options |= {"temperature": 0, "max_tokens": 20, "top_logprobs": 0}
            reply = engine.chat(conversation("", letters), **options)
            return [step.token_id for step in reply.logprobs]

        assert min(ids()) < len(letters)
        penalised = ids(repetition_penalty=100)
        assert min(penalised) >= len(letters) and len(set(penalised)) == len(penalised) > 5


def test_a_branch_is_rebuilt_with_the_options_that_shaped_its_prompt(tiny, tmp_path):
    folder = tiny(
        chat_template="{{ tone }} {{ reasoning_effort }} {{ strftime_now('%F') }}" + CHATML
    )
    options = {"template_args": {"tone": "dry"}, "reasoning_effort": "high"}
    options |= {"template_date": datetime.date(2031, 3, 4), "agent": "a"}
    messages = conversation(text(200), "hello")
    with Engine(folder, cache_dir=tmp_path, kv_bits=8) as engine:
        assert engine.render(messages, **options).startswith("dry high 2031-03-04<|im_start|>")
        engine.prime(messages, **options)
    with Engine(folder, cache_dir=tmp_path, kv_bits=16) as engine:
        engine.agents.rebuild("a")
        assert engine.chat(messages, max_tokens=1, **options).usage.cached_tokens > 200
