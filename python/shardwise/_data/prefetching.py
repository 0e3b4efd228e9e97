"""Decodes the pictures of the next few microbatches in the background."""

import collections
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from PIL import Image

from shardwise._C import ID_BITS, PICTURE
from shardwise._data.errors import LostPictureError
from shardwise._data.picture_table import PictureTable
from shardwise._data.processor import Processor

Pixels = dict[str, torch.Tensor]  # A model's arguments for some pictures.

AHEAD = 4  # Microbatches. Their pictures are all that is held.
_THREADS = 2


def pictures_in(rows: torch.Tensor, table: PictureTable) -> list[int]:
    """Lists their numbers in the order of the tokens."""
    numbers, counts = (rows[rows & PICTURE != 0] & ID_BITS).unique_consecutive(return_counts=True)
    pairs = zip(numbers.tolist(), counts.tolist(), strict=True)
    return [number for number, count in pairs for _ in range(count // table.entry(number).tokens)]


class Request:
    """The pictures of one microbatch.

    Attributes:
        failure: Why a blank has taken the place of one. The rank can then finish the step that the
            others are in, and all can drop it together.
    """

    def __init__(self, numbers: list[int], prefetcher: "Prefetcher") -> None:
        self.numbers = numbers
        self.failure: LostPictureError | None = None
        self._prefetcher = prefetcher

    def take(self) -> Pixels:
        """Waits for them. Nothing is kept, so a second call decodes them again."""
        return self._prefetcher.take(self)


class Prefetcher:
    """Works on the requests in the order in which they are made."""

    def __init__(self, table: PictureTable, processor: Processor) -> None:
        self._table, self._processor = table, processor
        self.token = processor.token
        self._pool = ThreadPoolExecutor(_THREADS, "shardwise-pictures")
        self._waiting: collections.deque[Request] = collections.deque()
        self._started: dict[Request, Future[Pixels]] = {}

    def request(self, rows: torch.Tensor) -> Request | None:
        if not (numbers := pictures_in(rows, self._table)):
            return None
        self._waiting.append(request := Request(numbers, self))
        self._start_more()
        return request

    def take(self, request: Request) -> Pixels:
        if request in self._waiting:
            self._waiting.remove(request)
        started = self._started.pop(request, None)
        self._start_more()
        return started.result() if started else self._load(request)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _start_more(self) -> None:
        while self._waiting and len(self._started) < AHEAD:
            request = self._waiting.popleft()
            self._started[request] = self._pool.submit(self._load, request)

    def _load(self, request: Request) -> Pixels:
        images = []
        for number in request.numbers:
            try:
                images.append(self._table.image(number))
            except LostPictureError as error:
                request.failure = error
                images.append(Image.new("RGB", self._table.entry(number).size))
        return self._processor.pixels_of(images)
