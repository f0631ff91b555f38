"""Pictures to show, and a tiny SmolVLM with random weights to show them to."""

import io
import json
from pathlib import Path

import mlx.core as mx
import numpy as np
import transformers
from mlx.utils import tree_flatten
from PIL import Image, ImageDraw, ImageFont
from tokenizers import Tokenizer

from kvmem import image_block
from kvmem_core.vision.siglip import Siglip
from tests import tiny
from tests.helpers import inside

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TILE_TOKENS = 16
_TEMPLATE = tiny.CHATML.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}{% for b in m.content %}"
    "{{ b.text if b.type == 'text' else '<image>' }}{% endfor %}{% endif %}",
)
_VISION = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2}
_VISION |= {"num_attention_heads": 1, "image_size": 32, "patch_size": 4}


def tiny_smolvlm(folder):
    """Its tiles are 32 pixels a side, and an image has up to 4 x 4 of them and an overview."""
    folder = Path(tiny.build(folder, chat_template=_TEMPLATE))
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    places = [f"<row_{row}_col_{column}>" for row in range(1, 5) for column in range(1, 5)]
    tokenizer.add_special_tokens(["<image>", "<fake_token_around_image>", "<global-img>", *places])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {
        "model_type": "idefics3",
        "text_config": json.loads((folder / "config.json").read_text()),
        "vision_config": _VISION,
        "scale_factor": 2,
        "image_token_id": tokenizer.token_to_id("<image>"),
    }
    (folder / "config.json").write_text(json.dumps(config))
    sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 32}}
    (folder / "preprocessor_config.json").write_text(json.dumps(sizes))

    text = mx.load(str(folder / "model.safetensors"))
    weights = {name.replace("model.", "model.text_model."): w for name, w in text.items()}
    tower = Siglip(transformers.Idefics3VisionConfig(**_VISION)).parameters()
    weights |= {f"model.vision_model.{name}": w for name, w in tree_flatten(tower)}
    patches = "model.vision_model.embeddings.patch_embedding.weight"
    weights[patches] = weights[patches].reshape(64, 3, 4, 4)
    weights["model.connector.modality_projection.proj.weight"] = mx.random.normal((64, 256)) / 16
    mx.eval(weights)
    mx.save_safetensors(str(folder / "model.safetensors"), weights)
    return str(folder)


def noise(seed, size=(64, 64)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size[::-1], 3), np.uint8))


def sign(text, colour="red"):
    """A picture that the real SmolVLM reads, in one tile."""
    image = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(image)
    pen.ellipse((156, 30, 356, 230), fill=colour)
    pen.text((40, 280), text, "black", ImageFont.load_default(72))
    return image


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(image):
    return image_block(image)["image_url"]["url"]


def user(*parts):
    """A message of texts, blocks and pictures."""
    blocks = [part if isinstance(part, str | dict) else image_block(part) for part in parts]
    return {"role": "user", "content": blocks}


def tiles_run(engine):
    return inside(engine, lambda core: core.looking.tiles_run)
