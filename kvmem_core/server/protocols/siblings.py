"""Fields of other APIs that set a reply's format, its instructions or its limits.

They come from OpenAI's two APIs, Anthropic's, Ollama's, vLLM's, SGLang's and llama.cpp's. Dropped,
they would give an answer that looks right and is not. So a protocol that does not obey one of them
refuses it.
"""

from collections.abc import Mapping
from typing import Any

from kvmem_core.server.http.failures import unsupported

# By the setting that they make, so that an error can name the protocol's own field for it.
_FIELDS = {
    "format": """response_format text output_config output_format format grammar json_schema regex
        ebnf structured_outputs structural_tag guided_json guided_regex guided_choice
        guided_grammar""",
    "instructions": "system instructions system_prompt",
    "conversation": """messages input prompt previous_response_id conversation thread context images
        documents suffix input_prefix input_suffix input_extra prompt_embeds""",
    "tools": "functions function_call mcp_servers web_search_options",
    "other": """template chat_template raw add_generation_prompt continue_final_message echo
        skip_special_tokens include_stop_str_in_output include_reasoning reasoning_format
        n n_cmpl best_of use_beam_search min_tokens min_new_tokens ignore_eos stop_token_ids
        stop_regex allowed_token_ids bad_words logits_processors truncate_prompt_tokens n_indent
        t_max_predict_ms logprobs top_logprobs n_probs prompt_logprobs lora modalities audio
        moderation background container compaction""",
}
SETTINGS = {name: setting for setting, names in _FIELDS.items() for name in names.split()}

# The values that ask for nothing, or for what kvmem does anyway.
_USUALLY_HARMLESS: tuple[Any, ...] = (False, "", "none", [])
_HARMLESS: dict[str, tuple[Any, ...]] = {
    "response_format": ({}, {"type": "text"}),
    "text": ({}, {"format": {"type": "text"}}),
    "output_config": ({},),
    "add_generation_prompt": (True,),
    "skip_special_tokens": (True,),
    "include_reasoning": (True,),
    "reasoning_format": ("auto", "deepseek"),
    "n": (1,),
    "n_cmpl": (1,),
    "best_of": (1,),
    "t_max_predict_ms": (-1, 0),
    "modalities": ([], ["text"]),
}


def refuse_siblings(foreign: Mapping[str, Any], instead: Mapping[str, str]) -> None:
    """Check the fields that a protocol does not read. `instead` has its own for each setting."""
    for name, setting in SETTINGS.items():
        value = foreign.get(name)
        if value is None or value in _HARMLESS.get(name, _USUALLY_HARMLESS):
            continue
        advice = f"; use {instead[setting]}" if setting in instead else ""
        raise unsupported(name, f"is not supported{advice}")
