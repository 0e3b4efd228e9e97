"""Generated pictures of coloured shapes, and chats that ask what they show."""

import json
import math
import random
from pathlib import Path

from PIL import Image, ImageDraw

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
# By default it would scale each picture up to 2,048 pixels, and encode 13 or 17 tiles of it.
PROCESSOR = {"do_image_splitting": False}

COLOURS = ("red", "green", "blue", "orange", "purple", "black")
# The distances of a shape's corners from its centre, all the way round.
SHAPES = {
    "triangle": [1.0] * 3,
    "square": [1.0] * 4,
    "pentagon": [1.0] * 5,
    "hexagon": [1.0] * 6,
    "circle": [1.0] * 90,
    "star": [1.0, 0.4] * 5,
    "diamond": [1.0, 0.5] * 2,
    "gear": [1.0, 1.0, 0.75, 0.75] * 8,
}


def _drawn(shape: str, colour: str, draw: random.Random) -> Image.Image:
    width = draw.randint(240, 640)
    height = round(width * draw.uniform(0.9, 1.1))
    image = Image.new("RGB", (width, height), tuple(draw.randint(200, 255) for _ in range(3)))
    radius = min(width, height) * draw.uniform(0.2, 0.4)
    x, y = (draw.uniform(radius, side - radius) for side in (width, height))
    turn, corners = draw.uniform(0, math.tau), []
    for index, distance in enumerate(SHAPES[shape]):
        angle = turn + math.tau * index / len(SHAPES[shape])
        corners.append(
            (x + radius * distance * math.cos(angle), y + radius * distance * math.sin(angle))
        )
    ImageDraw.Draw(image).polygon(corners, colour)
    return image


def write(path: Path, count: int, seed: int) -> Path:
    """Every fourth chat has two pictures. They go in a folder beside `path`."""
    draw, lines = random.Random(seed), []
    path.with_suffix("").mkdir()
    for index in range(count):
        files, names = [], []
        for number in range(2 if index % 4 == 3 else 1):
            shape, colour = draw.choice(list(SHAPES)), draw.choice(COLOURS)
            files.append(f"{path.stem}/{index}-{number}.jpg")
            names.append(f"{colour} {shape}")
            _drawn(shape, colour, draw).save(path.parent / files[-1], quality=90)
        question = "Name the colour and the shape in each picture."
        asked = [*[{"type": "image"}] * len(files), {"type": "text", "text": question}]
        messages = [
            {"role": "user", "content": asked},
            {"role": "assistant", "content": [{"type": "text", "text": " and ".join(names)}]},
        ]
        lines.append(json.dumps({"messages": messages, "images": files}) + "\n")
    path.write_text("".join(lines))
    return path
