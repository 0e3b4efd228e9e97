"""Real chats that need no download: functions of Python's library, and their docstrings."""

import ast
import json
import random
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from transformers import AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MOST_TOKENS = 256
TRAINED, HELD_OUT = 500, 100

Chat = list[dict[str, str]]


def write(folder: Path) -> tuple[Path, Path]:
    """Writes the chats for training and those that are held out, and returns their files."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # Some functions share a docstring, which must not be on both sides.
    chats = list({chat[-1]["content"]: chat for chat in _chats()}.values())
    random.Random(0).shuffle(chats)
    lines = [
        json.dumps({"messages": chat}) + "\n"
        for chat in chats
        if len(tokenizer.apply_chat_template(chat, return_dict=False)) <= MOST_TOKENS
    ]
    trained, held_out = folder / "trained.jsonl", folder / "held-out.jsonl"
    trained.write_text("".join(lines[:TRAINED]))
    held_out.write_text("".join(lines[TRAINED : TRAINED + HELD_OUT]))
    return trained, held_out


def _chats() -> Iterator[Chat]:
    for module in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        for node in ast.walk(ast.parse(module.read_bytes())):
            if not isinstance(node, ast.FunctionDef) or len(node.body) < 2:
                continue
            if len(docstring := ast.get_docstring(node) or "") >= 60:
                del node.body[0]
                question = f"Write a docstring for this function.\n\n{ast.unparse(node)}"
                yield [
                    {"role": "user", "content": question},
                    {"role": "assistant", "content": docstring},
                ]
