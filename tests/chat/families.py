"""Real chat templates, on SmolLM2's vocabulary with each family's control tokens added."""

import importlib
import importlib.util
import json
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest
from mlx_lm.tokenizer_utils import TokenizerWrapper, _infer_tool_parser
from tokenizers import AddedToken, Tokenizer
from transformers import PreTrainedTokenizerFast

from kvmem_core.chat.format import ChatFormat
from kvmem_core.model.files import locate
from kvmem_core.options import Options
from tests.conftest import SMOL

# Found without importing trl, which needs PyTorch.
TEMPLATES = Path(importlib.util.find_spec("trl").submodule_search_locations[0]) / "chat_templates"

_CONTROL = re.compile(
    r"<\|[\w\"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|seed:\w+)>"
)
_ENDS = {
    "llama": ("<|begin_of_text|>", "<|eot_id|>"),
    "gemma": ("<bos>", "<eos>"),
    "mistral": ("<s>", "</s>"),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>"),
    "gptoss": (None, "<|return|>"),
    "phi": (None, "<|endoftext|>"),
    "glm": (None, "<|endoftext|>"),
    "muse": (None, "<|eot|>"),
}

# Templates in which the model's own tool syntax is used, and those that get the built-in one.
NATIVE = [
    *("qwen2_5", "qwen3", "qwen3_5_think", "qwen3_coder", "llama3_1", "llama3_2", "gemma4"),
    *("mistral_medium_3_5", "deepseekv4_1_flash", "gptoss", "glm4_7", "lfm2_2_5"),
]
BUILT_IN = ["smollm2", "gemma3", "mistral", "deepseekv3", "phi3", "phi4_mini", "none"]
FAMILIES = NATIVE + BUILT_IN


_TURNS = (
    "{% for m in messages %}<|im_start|>{{ 'user' if m.role == 'tool' else m.role }}\n"
    "{{ m.content }}CALLS<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Shaped like templates that trl lacks: SmolLM3's, which writes no calls, and Seed-OSS's.
OWN = {
    "none": None,
    "describing": "{% if tools %}<|im_start|>system\n{{ tools | tojson }}\nCall within "
    "<tool_call></tool_call>. Reason within <think></think>.<|im_end|>\n{% endif %}"
    + _TURNS.replace("CALLS", ""),
    "seed": "{% if tools %}{{ tools | tojson }}{% endif %}{# <seed:think></seed:think> #}"
    + _TURNS.replace(
        "CALLS",
        "{% for c in m.tool_calls or [] %}<seed:tool_call>\n<function={{ c.function.name }}>\n"
        "{% for k, v in c.function.arguments.items() %}<parameter={{ k }}>"
        "{{ v if v is string else v | tojson }}</parameter>\n{% endfor %}</function>\n"
        "</seed:tool_call>{% endfor %}",
    ),
}


@dataclass
class Family:
    tokenizer: TokenizerWrapper
    format: ChatFormat

    def prompt(self, messages, **options):
        return self.format.prompt(messages, Options.parse(options))

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def decode(self, tokens):
        return self.tokenizer.decode([int(token) for token in tokens])

    def text(self, messages, **options):
        return self.decode(self.prompt(messages, **options).tokens)

    def parse(self, prompt, reply, *, end=True):
        """Feeds a reply, given as text or tokens, and checks that the chunks join to the whole."""
        tokens = self.encode(reply) if isinstance(reply, str) else list(reply)
        parser = self.format.parser(prompt)
        chunks = [parser.feed(token) for token in tokens + [self.tokenizer.eos_token_id] * end]
        chunks = [chunk for chunk in [*chunks, parser.finish()] if chunk]
        assert "".join(chunk.text for chunk in chunks) == parser.text
        assert "".join(chunk.reasoning for chunk in chunks) == parser.reasoning
        assert [call for chunk in chunks for call in chunk.tool_calls] == parser.tool_calls
        check_deltas(parser, chunks)
        return parser


def check_deltas(parser, chunks):
    """The pieces of a valid call join to its arguments, and those of any other to no JSON."""
    joined = {}
    for delta in (delta for chunk in chunks for delta in chunk.tool_call_deltas):
        joined[delta.id] = joined.get(delta.id, "") + delta.arguments
    for call in parser.tool_calls:
        assert json.loads(joined.pop(call.id)) == call.arguments
    for text in joined.values():
        with pytest.raises((ValueError, RecursionError)):
            json.loads(text)


@cache
def _vocabulary():
    """The first merges only: a small tokenizer loads and builds its grammar tables far sooner."""
    data = json.loads((locate(SMOL) / "tokenizer.json").read_text(encoding="utf-8"))
    model = data["model"]
    model["vocab"] = {name: token for name, token in model["vocab"].items() if token < 4000}
    pairs = (pair.split(" ") if isinstance(pair, str) else pair for pair in model["merges"])
    model["merges"] = [[a, b] for a, b in pairs if {a, b, a + b} <= model["vocab"].keys()]
    return json.dumps(data)


def wrap(backend, source, **tokens):
    inner = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=source, **tokens)
    tools = {}
    if kind := _infer_tool_parser(inner):
        module = importlib.import_module(f"mlx_lm.tool_parsers.{kind}")
        tools = {
            "tool_parser": module.parse_tool_call,
            "tool_call_start": module.tool_call_start,
            "tool_call_end": module.tool_call_end,
        }
    tokenizer = TokenizerWrapper(inner, **tools)
    return Family(tokenizer, ChatFormat(tokenizer, len(tokenizer) + 7))


@cache
def family(name):
    source = OWN[name] if name in OWN else (TEMPLATES / f"{name}.jinja").read_text(encoding="utf-8")
    bos, eos = next((v for k, v in _ENDS.items() if name.startswith(k)), (None, "<|im_end|>"))
    controls = set(_CONTROL.findall(source or ""))
    if name.startswith("phi"):
        controls |= {"<|system|>", "<|user|>", "<|assistant|>"}
    if name == "lfm2":
        controls |= {"<|tool_call_start|>", "<|tool_call_end|>"}
    if name == "gptoss":
        controls.add("<|constrain|>")
    backend = Tokenizer.from_str(_vocabulary())
    for text in sorted(controls):
        # As in the real vocabularies, many of these are not flagged as special.
        special = "|" in text or text.startswith(("[", "<start", "<end"))
        strips = name == "phi3" and special
        backend.add_tokens([AddedToken(text, special=special, normalized=False, rstrip=strips)])
    return wrap(backend, source, bos_token=bos, eos_token=eos)


def user(content, **fields):
    return {"role": "user", "content": content, **fields}


def system(content):
    return {"role": "system", "content": content}


def assistant(content, *calls):
    """Each call is an id, a name and arguments."""
    entries = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for call_id, name, arguments in calls
    ]
    return {"role": "assistant", "content": content} | ({"tool_calls": entries} if calls else {})


def result(call_id, content):
    return {"role": "tool", "tool_call_id": call_id, "content": content}


def tool(name, required=(), description="Does a thing.", **properties):
    parameters = {"type": "object", "properties": properties, "required": list(required)}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}


WEATHER = tool("weather", ["city"], city={"type": "string"}, days={"type": "integer"})
CLOCK = tool("clock")
TOOLS = [WEATHER, CLOCK]
