"""Finds out by running a model whether it is causal, and whether rows may be packed or padded.

One text fills a row. Its logits there are compared with those of its prefixes alone, beside
another row, and packed behind other documents. The rows have the run's length, because many
models change past a threshold, and the model computes in fp32, because rounding to bf16 would
hide such a change. In all, that takes about three rows' forwards, which the ranks share.
If the data has pictures, a document with one is then compared in the same ways.
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch.nn.utils.rnn import pad_sequence
from torch.overrides import TorchFunctionMode

from shardwise._C import DOCUMENT_START, ID_BITS, LABELLED, PADDING, PICTURE, Batching, documents_in
from shardwise._data.batches import text_ids_in
from shardwise._data.corpus import Corpus
from shardwise._distributed.agreement import all_gather_values, on_every_rank
from shardwise._models.description import Description
from shardwise._utils.input_errors import first_line
from shardwise.errors import Error, InputError, RankFailedError

ROWS = 16  # How many of the corpus's rows the probe's tokens are drawn from.
NOTES = {
    Batching.PADDED: "packing would change this model's results, so each document gets its own row",
    Batching.UNPADDED: "padding would change this model's results, so each document runs alone",
}

_SHORTEST = 8  # The fewest tokens in which the trials can tell anything.
_NEAR = 24  # This many positions are compared at each end of a prefix,
_SPREAD = 96  # and this many over the whole text,
_LOGITS = 1024  # each by about this many of its logits.


class Forward(Protocol):
    def __call__(
        self, rows: torch.Tensor, columns: torch.Tensor, of_backbone: bool
    ) -> torch.Tensor | None:
        """The logits, or the backbone's output, at some columns of the last row.

        Of a pipeline's stages, only the last has them.
        """


@dataclass(frozen=True, eq=False)
class _Trial:
    rows: torch.Tensor
    prefixes: list[range]  # The columns of the last row in which the text starts anew.


class _Result(NamedTuple):
    values: torch.Tensor  # A row for each position that is compared.
    candidates: set[int]  # These are the sizes of the sets from which the model chose its top k.


class Probe:
    """`rank` counts among the `ranks` whose data differ."""

    def __init__(
        self,
        model: Description,
        forward: Forward,
        rows: torch.Tensor,
        seq_len: int,
        rank: int,
        ranks: int,
    ) -> None:
        self._model = model
        self._forward = forward
        self._data_rank, self._ranks = rank, ranks
        length = max(seq_len, _SHORTEST)
        self._text, self._other = _two_texts(rows, length)
        # Unlike others, a token that is learnt cannot be one that frames a picture.
        self._plain = rows[rows & LABELLED != 0][:1] & ID_BITS
        self.short_row = _row(self._text[:_SHORTEST])[None]

        # For most thresholds, one of these lengths is not far below it, and the row's is above.
        self._cuts = [3 * length // 4 | 1]
        while self._cuts[-1] > 3:
            self._cuts.append(max(self._cuts[-1] // 8 | 1, 3))
        ends = [torch.arange(max(cut - _NEAR, 0), cut) for cut in (min(_NEAR, length), *self._cuts)]
        spread = torch.linspace(0, length - 1, _SPREAD).long()
        self._positions: torch.Tensor = torch.cat([*ends, spread]).unique()

        self._depth = max(len(model.blocks), 1)
        # Sums in another order differ by rounding, which grows with their length and number.
        self._tolerance = 8 * torch.finfo(torch.float32).eps * math.sqrt(model.width * self._depth)

    def fastest_batching(self) -> Batching:
        """It must change no logits. A model that is not causal is refused. Collective."""
        text, other = self._text, self._other
        short = min(len(text) // 4, _NEAR)
        whole = _Trial(_row(text)[None], [range(len(text))])
        alone = [_Trial(_row(text[:cut])[None], [range(cut)]) for cut in self._cuts]
        padded = _Trial(_stacked(_row(other[: 2 * short]), _row(text[:short])), [range(short)])
        packed = self._packed_trials(short)
        results = self._run([whole, *alone, padded, *packed])

        def agree(trials: list[_Trial]) -> bool:
            return all(self._agrees(trial, results[trial], results[whole]) for trial in trials)

        if not agree(alone):  # Either the row's length matters, or what is in the rest of it.
            self._check_is_causal(whole)
            return Batching.UNPADDED
        # Sparse attention picks among a row's tokens, and `topk` breaks ties by how many there
        # are. Ties are too rare in these trials to rely on, and common in bf16.
        picks_tokens = results[whole].candidates != results[alone[-1]].candidates
        if picks_tokens or not agree([padded]):
            return Batching.UNPADDED
        return Batching.PACKED if packed and agree(packed) else Batching.PADDED

    def with_pictures(self, batching: Batching, documents: list[torch.Tensor]) -> Batching:
        """Returns `batching`, or a more careful one if pictures need that. Collective."""
        text, other = documents[0], documents[-1]
        near = min(len(text), len(self._text), _NEAR)

        def trial(*rows: torch.Tensor, end: int) -> _Trial:
            return _Trial(_stacked(*rows), [range(end - near, end)])

        # Plain text opens the row, since a mask may look a picture up by position and not column.
        packed = _row(self._plain.expand(len(text) | 1), other, text)
        ways = {
            Batching.PACKED: trial(packed, end=len(packed)),
            Batching.PADDED: trial(torch.cat([other, self._plain]), text, end=len(text)),
        }
        alone, results = trial(text, end=len(text)), dict[_Trial, _Result]()
        for way in list(ways)[list(ways).index(batching) :] if batching in ways else ():
            results |= self._run([one for one in (alone, ways[way]) if one not in results])
            if self._agrees(ways[way], results[ways[way]], results[alone]):
                return way
        return Batching.UNPADDED

    def _check_is_causal(self, whole: _Trial) -> None:
        """Compares the backbone's states of the tokens, not a stream that only feeds the head."""
        cut = self._cuts[0]
        trial = _Trial(_row(torch.cat([self._text[:cut], self._other[cut:]]))[None], [range(cut)])
        results = self._run([whole, trial], of_backbone=True)
        if not self._agrees(trial, results[trial], results[whole]):
            raise InputError(
                f"model.name is a {self._model.name} in which each token sees those "
                "after it, and so its label; choose a causal language model"
                + (
                    ', or set "is_decoder": true in its config.json'
                    if self._model.is_encoder
                    else ""
                )
            )

    def _packed_trials(self, short: int) -> list[_Trial]:
        if "position_ids" not in self._model.arguments:
            return []
        text, other = self._text, self._other
        # An odd offset shifts the text against any chunks or blocks that the model has.
        lead = 3 if len(text) > 2 * _SHORTEST else 1
        last = len(text) - short
        full = _row(other[:lead], text[: last - lead], text[:short])
        pair = _stacked(_row(other[:short], other[:lead]), _row(other[:lead], text[:short]))
        return [
            _Trial(full[None], [range(lead, last), range(last, len(text))]),
            _Trial(pair, [range(lead, lead + short)]),
        ]

    def _run(self, trials: list[_Trial], of_backbone: bool = False) -> dict[_Trial, _Result]:
        """The ranks share the trials, and all get the results."""
        order = sorted(range(len(trials)), key=lambda index: -trials[index].rows.numel())
        order += order[-1:] * (-len(order) % self._ranks)  # All must run the model equally often.
        own = {}
        for index in order[self._data_rank :: self._ranks]:
            trial = trials[index]
            columns = torch.cat([one.start + self._positions_in(one) for one in trial.prefixes])
            with _TopKWatcher() as watcher:
                values = self._forward(trial.rows, columns, of_backbone)
            own[index] = None if values is None else _sample_of(values), watcher.candidates
            del values  # With a large vocabulary, two trials' logits would be the run's peak.
        parts = all_gather_values(own)

        def result_of(index: int) -> _Result:
            samples, counts = zip(*(part[index] for part in parts if index in part), strict=True)
            return _Result(next(one for one in samples if one is not None), set().union(*counts))

        return {trial: result_of(index) for index, trial in enumerate(trials)}

    def _positions_in(self, prefix: range) -> torch.Tensor:
        return self._positions[self._positions < len(prefix)]

    def _agrees(self, trial: _Trial, found: _Result, expected: _Result) -> bool:
        counts = [len(self._positions_in(prefix)) for prefix in trial.prefixes]
        for values in found.values.split(counts):
            wanted = expected.values[: len(values)]
            differs = (values - wanted).norm(dim=-1) > self._tolerance * wanted.norm(dim=-1)
            # Now and then, rounding tips a router's choice for one token in one layer.
            if differs.sum() > len(values) * self._depth // 1000:
                return False
        return True


class _TopKWatcher(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.candidates: set[int] = set()

    def __torch_function__(
        self, function: Any, _types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **(kwargs or {}))
        if function in (torch.topk, torch.Tensor.topk):
            scores = args[0] if args else kwargs["input"]
            sizes = zip(scores.shape, result[0].shape, strict=True)
            self.candidates.update(before for before, after in sizes if after < before)
        return result


def _sample_of(values: torch.Tensor) -> torch.Tensor:
    sample = values[..., :: math.ceil(values.shape[-1] / _LOGITS)].flatten(1).float().cpu()
    # A model rules a token out with a huge logit, which would drown the others.
    return sample.where(sample.abs() < 1e4, 0)


def _two_texts(rows: torch.Tensor, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The texts differ everywhere. They use the data's tokens, since others may stand for images.

    Tokens repeat as in real text, which gives a model that ranks them ties to break.
    """
    generator = torch.Generator().manual_seed(0)
    ids = text_ids_in(rows).unique()
    ids = ids[torch.randperm(len(ids), generator=generator)][: max(length // 4, _SHORTEST)]
    choices = torch.randint(len(ids), (length,), generator=generator)
    return ids[choices], ids.roll(1)[choices]


def documents_with_pictures(corpus: Corpus) -> list[torch.Tensor]:
    """Takes the two shortest documents with pictures, each cut a few tokens behind its last."""
    rows = corpus.take(corpus.summary.picture_rows)
    ends = ((one, (one & PICTURE).nonzero()) for one in documents_in(rows))
    cut = [one[: int(found[-1]) + _NEAR] for one, found in ends if len(found) > 0]
    return sorted(cut, key=len)[:2]


def _row(*documents: torch.Tensor) -> torch.Tensor:
    return torch.cat([torch.cat([one[:1] | DOCUMENT_START, one[1:]]) for one in documents])


def _stacked(*rows: torch.Tensor) -> torch.Tensor:
    return pad_sequence(list(rows), batch_first=True, padding_value=PADDING)


@contextlib.contextmanager
def refusing_failure(model: Description, has_pictures: bool) -> Iterator[None]:
    """Refuses a model that fails the first forward, where all ranks have one input. Collective."""
    with on_every_rank(InputError):
        try:
            yield
        except RankFailedError:
            pass  # If another stage has raised, it tells why. If a rank is lost, agreeing fails.
        except InputError:
            raise
        except Exception as error:
            inputs = "what its processor makes of a picture" if has_pictures else "plain token ids"
            raise InputError(
                f"model.name is a {model.name}, whose forward fails on {inputs} "
                f"({type(error).__name__}: {first_line(error)}); "
                f"{'check any model.processor, or ' * has_pictures}choose another model, or "
                "another layout if `parallel` splits this one"
            ) from error


@contextlib.contextmanager
def refusing_sharding_errors(model: Description) -> Iterator[None]:
    """Wraps the first step, in which sharding may object to what a model does only in training."""
    try:
        yield
    except Error as error:
        if type(error) is not Error:  # The ranks have failed, and not the model.
            raise
        raise InputError(
            f"model.name is a {model.name}, which cannot be trained in shards "
            f"({first_line(error).partition('. ')[0]}); choose another model"
        ) from error


@contextlib.contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """A model that draws random numbers gets the same each time, and the run's are not used up."""
    vendor = torch.get_device_module(device)
    devices = [device] if device.type != "cpu" and hasattr(vendor, "get_rng_state") else []
    with torch.random.fork_rng(devices, device_type=device.type):
        torch.manual_seed(0)
        yield
