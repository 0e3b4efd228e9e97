"""The held-out loss at several rates, from which the default rates are chosen.

docs/recipe.md has the figures and the choice.
"""

import argparse
import tempfile
from pathlib import Path

import commands
import docstring_chats

RATES = {"full": (1e-5, 3e-5, 1e-4, 3e-4), "lora": (1e-4, 3e-4, 1e-3, 3e-3, 1e-2)}


def main(folder: Path, model: str, rates_by_method: dict[str, list[float]]) -> None:
    trained, held_out = docstring_chats.write(folder)
    for method, rates in rates_by_method.items():
        for rate in rates:
            recipe = {
                "model": {"name": model, "lora": {} if method == "lora" else None},
                "data": {"path": str(trained), "eval_path": str(held_out)},
                "optimizer": {"lr": rate},
            }
            command, output = commands.shardwise_train(recipe), folder / f"{method}-{rate:.0e}"
            last = commands.run(command, output, timed=range(10**6)).metrics[-1]
            print(f"{method} at {rate:.0e}: {last['eval_loss']:.3f} after {last['step']} steps")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=docstring_chats.MODEL)
    for name, usual in RATES.items():
        parser.add_argument(f"--{name}", nargs="*", type=float, default=usual, metavar="RATE")
    options = vars(parser.parse_args())
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        main(Path(scratch).resolve(), options.pop("model"), options)
