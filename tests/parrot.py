"""A real model whose weights make it give the same reply to every prompt."""

import json
from pathlib import Path

import mlx.core as mx
import numpy as np
from tokenizers import pre_tokenizers

from tests import tiny


def build(folder, *pieces):
    """Each piece is one token. With attention silenced, a token decides the next one alone.

    Where a grammar forbids the next piece, any piece that it allows comes before other tokens.
    So `"<tool_call>", " 2}"` calls the only tool with 2: the grammar supplies the rest.
    """
    folder = Path(tiny.build(folder))
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary |= {token["content"]: token["id"] for token in tokenizer["added_tokens"]}
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    ids = [vocabulary.setdefault(spell(piece)[0][0], len(vocabulary)) for piece in pieces]
    assert len(set(ids)) == len(ids) and min(ids) > 257, "pieces must be distinct and not one byte"
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))

    weights = {k: np.array(v) for k, v in mx.load(str(folder / "model.safetensors")).items()}
    for name in weights:
        if name.endswith(("o_proj.weight", "down_proj.weight", "lm_head.weight")):
            weights[name][:] = 0
    states = np.zeros(tiny.VOCABULARY, int)
    states[ids] = np.arange(1, len(ids) + 1)
    weights["model.embed_tokens.weight"] = np.eye(64, dtype=np.float32)[states]
    for state, following in enumerate([*ids, vocabulary["<|im_end|>"]]):
        weights["lm_head.weight"][following] = 5
        weights["lm_head.weight"][following, state] = 10
    arrays = {name: mx.array(value) for name, value in weights.items()}
    mx.save_safetensors(str(folder / "model.safetensors"), arrays)
    return str(folder)
