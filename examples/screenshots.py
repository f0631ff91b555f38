"""An agent that looks at screenshots, and answers several questions about each.

    python examples/screenshots.py [--model MODEL] [SCREENSHOT ...]

Without files, it draws two screens of its own. Only the first question about a screenshot runs the
vision tower. Run it twice: the second run reads the screenshots' caches from disk.
"""

import argparse

from PIL import Image, ImageDraw, ImageFont

from kvmem import Engine, image_block

QUESTIONS = ["What does the text say?", "What colour is the bar at the top?"]


def drawn_screen(colour: str, text: str) -> Image.Image:
    screen = Image.new("RGB", (512, 512), "white")
    pen = ImageDraw.Draw(screen)
    pen.rectangle((0, 0, 512, 110), fill=colour)
    pen.text((30, 230), text, "black", ImageFont.load_default(56))
    return screen


parser = argparse.ArgumentParser()
parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
parser.add_argument("screenshots", nargs="*")
args = parser.parse_args()
drawn = [drawn_screen("green", "Build 41 passed"), drawn_screen("red", "Build 42 failed")]

with Engine(args.model) as engine:
    for screenshot in args.screenshots or drawn:
        messages = []
        attached = [image_block(screenshot)]
        for question in QUESTIONS:
            messages.append({"role": "user", "content": [*attached, question]})
            attached = []
            reply = engine.chat(messages, agent="watcher", max_tokens=30, temperature=0)
            messages.append({"role": "assistant", "content": reply.text})
            print(question, reply.text.strip())
            print(
                f"    {reply.timing.first_token:.2f} s, {reply.cache.source}: {reply.cache.reason}"
            )
