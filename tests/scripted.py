"""A real model that answers a phrase in the latest messages with a set reply.

Its chat template is Qwen 2.5's, followed by a cue token for the phrase that it finds. With
attention silenced, the cue alone decides the next token, and that token spells the whole reply.
"""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import Tokenizer, pre_tokenizers

from kvmem_core.model.files import locate
from tests import tiny
from tests.chat.families import TEMPLATES
from tests.conftest import SMOL

_CUES = """
{%- set latest = namespace(text="") -%}
{%- for message in messages -%}
  {%- set latest.text = "" if message.role == "assistant" else latest.text + message.content -%}
{%- endfor -%}
{%- if not add_generation_prompt -%}BRANCHES{%- endif -%}"""


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def build(folder, replies, otherwise="Hello there."):
    """`replies` maps phrases to replies, and the first that is found counts."""
    cues = [f"<|cue_{number}|>" for number in range(len(replies))]
    branches = [
        f"{{%- elif {json.dumps(phrase)} in latest.text -%}}{cue}"
        for phrase, cue in zip(replies, cues, strict=True)
    ]
    template = (TEMPLATES / "qwen2_5.jinja").read_text() + _CUES
    template = template.replace("BRANCHES", "".join(branches))

    data = json.loads((locate(SMOL) / "tokenizer.json").read_text())
    vocabulary = data["model"]["vocab"]
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    default, *answers = (
        vocabulary.setdefault(spell(text)[0][0], len(vocabulary))
        for text in (otherwise, *replies.values())
    )
    tokenizer = Tokenizer.from_str(json.dumps(data))
    tokenizer.add_special_tokens(cues)

    size = tokenizer.get_vocab_size()
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    settings = {"chat_template": template, "vocab_size": size, "max_position_embeddings": 131072}
    folder = Path(tiny.build(folder, **shape, **settings))
    tokenizer.save(str(folder / "tokenizer.json"))

    weights = {k: np.array(v) for k, v in mx.load(str(folder / "model.safetensors")).items()}
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weights[name][:] = 0
    states = np.zeros(size, int)
    states[[default, *answers]] = 1
    states[[tokenizer.token_to_id(cue) for cue in cues]] = np.arange(2, len(cues) + 2)
    weights["model.embed_tokens.weight"] = np.eye(64, dtype=np.float32)[states]
    for state, following in enumerate([default, tokenizer.token_to_id("<|im_end|>"), *answers]):
        weights["lm_head.weight"][following, state] = 10
    arrays = {name: mx.array(value) for name, value in weights.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    return str(folder)
