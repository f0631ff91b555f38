"""SmolVLM's cold turn in transformers, for `benchmarks.towers`, which runs this in a process."""

import copy
import json
import sys
import time
from typing import Any

from tests.vision import reference

sys.path.append(str(reference.TORCH))

import torch
import transformers


def same_tiles(folder: str, messages: Any, prompt_tokens: int) -> Any:
    """Return a processor that cuts an image as kvmem did. By default it would make more tiles."""
    processor = reference.load_processor(folder, transformers.AutoConfig.from_pretrained(folder))
    processor.tokenizer.chat_template = processor.get_processor_dict(folder)[0]["chat_template"]
    tile = processor.image_processor.max_image_size["longest_edge"]
    for along in range(1, 5):
        processor.image_processor.size.longest_edge = along * tile
        inputs = reference.inputs_for(processor, copy.deepcopy(messages))
        if inputs["input_ids"].shape[1] == prompt_tokens:
            return processor
    raise SystemExit(f"no size of the image gives transformers a prompt of {prompt_tokens} tokens")


def main() -> None:
    folder, conversations, tokens, prompt_tokens = json.load(sys.stdin)
    processor = same_tiles(folder, conversations[0], prompt_tokens)
    results = {}
    native = torch.ops.mkldnn._is_mkldnn_bf16_supported()  # elsewhere it is far slower
    for dtype in (torch.float32, torch.bfloat16) if native else (torch.float32,):
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=dtype)
        times = []
        for messages in copy.deepcopy(conversations):
            began = time.perf_counter()
            inputs = reference.inputs_for(processor, messages).to(dtype)
            model.generate(**inputs, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
            times.append(1000 * (time.perf_counter() - began))
        results[f"transformers, {dtype}"] = {"cold: whole turn, ms": times[1:]}
    print(json.dumps(results))


if __name__ == "__main__":
    main()
