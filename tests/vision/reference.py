"""transformers' own processors and models, in a process of their own.

    python tests/vision/reference.py FOLDER...

Each folder gets random weights. For each conversation in its `cases.json`, the prompt and the
log probabilities of a greedy reply go to `expected.npz`.

Torch is kept out of the project's environment, where transformers would import it in every test.
"""

import base64
import io
import json
import sys
from pathlib import Path

TORCH = Path(__file__).parents[2] / ".venv" / "torch"  # `python3 run slow` installs it
REPLY_TOKENS = 3

# The processor, its processor of images, and its other parts, which would need torchvision.
_QWEN = "Qwen3VLProcessor", "Qwen2VLImageProcessorPil", ["video_processor"]
_PROCESSORS = {
    "idefics3": ("Idefics3Processor", "Idefics3ImageProcessorPil", []),
    # SmolVLM 2's own needs another package, to spell out the length of a video.
    "smolvlm": ("Idefics3Processor", "SmolVLMImageProcessorPil", []),
    "gemma3": ("Gemma3Processor", "Gemma3ImageProcessorPil", []),
    "gemma4": (
        "Gemma4Processor",
        "Gemma4ImageProcessorPil",
        ["video_processor", "feature_extractor"],
    ),
}
_PROCESSORS["gemma4_unified"] = _PROCESSORS["gemma4"]


def load_processor(folder, config):
    import transformers

    whole, for_images, others = _PROCESSORS.get(config.model_type, _QWEN)
    parts = dict.fromkeys(others)
    parts["tokenizer"] = transformers.AutoTokenizer.from_pretrained(folder)
    parts["image_processor"] = getattr(transformers, for_images).from_pretrained(folder)
    if config.model_type == "gemma3":
        parts["image_seq_length"] = config.mm_tokens_per_image
    elif config.model_type == "gemma4_unified":  # its own processor of images needs torchvision
        parts["image_processor"].patch_size = config.vision_config.model_patch_size
        parts["image_processor"].pooling_kernel_size = 1
    elif hasattr(config, "scale_factor"):
        side = config.vision_config.image_size // config.vision_config.patch_size
        parts["image_seq_len"] = (side // config.scale_factor) ** 2
    kind = getattr(transformers, whole)
    kind.check_argument_for_proper_class = lambda *_: None
    return kind(**parts)


def random_model(config):
    """No weight keeps a neutral value, which would hide a step that is left out."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config).float().eval()
    for name, weight in model.state_dict().items():
        if name.endswith(("_min", "_max")):
            weight.uniform_(1.5, 2.5).mul_(-1 if name.endswith("_min") else 1)
        elif weight.ndim < 2:
            weight.add_(0.2 * torch.randn(weight.shape))
            if name.endswith("std_scale"):
                weight.uniform_(0.5, 1.5)
            elif name.endswith("std_bias"):
                weight.normal_()
            elif config.model_type.startswith("gemma4") and "k_norm" in name:
                weight.div_(6)  # its attention has no scale; training puts one here
        else:
            inputs = weight[0].numel() if weight.ndim > 3 else weight.shape[-1]
            weight.normal_(0, inputs**-0.5)
    return model


def publish(model, folder):
    """Save the weights in the publisher's layout. For Qwen's experts, transformers has others."""
    from safetensors.torch import load_file, save_file

    kind = model.config.model_type
    model.save_pretrained(folder / "saved", save_original_format=kind != "qwen3_5_moe")
    weights = load_file(folder / "saved" / "model.safetensors")
    for name in weights:
        if kind == "qwen3_vl_moe" and ".experts." in name:
            weights[name] = weights[name].mT.contiguous()
    save_file(weights, folder / "model.safetensors")


def inputs_for(processor, messages):
    from PIL import Image

    images = []
    for message in messages:
        for block in message["content"]:
            if url := block.pop("image_url", None):
                images.append(Image.open(io.BytesIO(base64.b64decode(url["url"].split(",")[1]))))
                block["type"] = "image"
    text = processor.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, enable_thinking=False, tokenize=False
    )
    options = {"add_special_tokens": False, "padding": False, "return_tensors": "pt"}
    return processor(text=[text], images=[images] if images else None, **options)


def masks(model, inputs):
    """Gemma 4 12B has two sets of masks. These are the ones that the other sizes have."""
    if model.config.model_type != "gemma4_unified":
        return {}
    embedded = model.get_input_embeddings()(inputs["input_ids"])
    kinds = inputs["mm_token_type_ids"]
    made = model.create_masks_for_generate(model.config, embedded, None, None, None, kinds)
    return {"attention_mask": made}


def greedy(model, inputs):
    """Run the whole sequence again for each token, with no cache."""
    import torch

    inputs = dict(inputs)
    rows = []
    for _ in range(REPLY_TOKENS):
        logits = model(**inputs | masks(model, inputs), use_cache=False).logits
        rows.append(logits[0, -1].log_softmax(-1))
        added = {"input_ids": rows[-1].argmax(), "attention_mask": 1}
        for name in inputs.keys() & {*added, "token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.cat([inputs[name], torch.tensor([[added.get(name, 0)]])], 1)
    return torch.stack(rows).numpy()


def main(folders):
    sys.path.append(str(TORCH))  # last, so that the project's own packages win
    import numpy as np
    import torch
    import transformers

    torch.set_grad_enabled(False)
    torch.set_num_threads(1)
    for folder in map(Path, folders):
        config = transformers.AutoConfig.from_pretrained(folder)
        model = random_model(config)
        publish(model, folder)
        processor = load_processor(folder, config)
        expected = {}
        for name, messages in json.loads((folder / "cases.json").read_text()).items():
            inputs = inputs_for(processor, messages)
            expected[f"{name} prompt"] = inputs["input_ids"][0].numpy()
            expected[name] = greedy(model, inputs)
        np.savez(folder / "expected.npz", **expected)


if __name__ == "__main__":
    main(sys.argv[1:])
