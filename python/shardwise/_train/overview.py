"""What a run says of its inputs before it trains."""

import itertools
import json
from collections.abc import Iterator

import torch

from shardwise._C import ID_BITS, LABELLED, PICTURE, documents_in
from shardwise._data.building import weights_of
from shardwise._data.corpus import Corpus
from shardwise._data.files import DataSource, names_of, skipped_files
from shardwise._data.picture_files import SUFFIXES
from shardwise._data.prefetching import pictures_in
from shardwise._models.adapters import lora
from shardwise._train.inputs import Inputs
from shardwise._train.recipe import Optimizer
from shardwise._utils.text import listed, printable

_SAMPLES = 3
_SAMPLE_TOKENS = 2000


def summary(inputs: Inputs, ranks: int, device_type: str) -> str:
    recipe = inputs.recipe
    layout = ", ".join(f"{name} {size}" for name, size in recipe.parallel.sizes(ranks).items())
    if recipe.parallel.expert > 1:
        layout += f"; experts over {recipe.parallel.expert}"
    lines = [*of_model_and_data(inputs), f"layout  {ranks} {device_type} rank(s): {layout}"]
    if inputs.stages:
        blocks = ", ".join(f"{stage[0]} to {stage[-1]}" for stage in inputs.stages)
        lines.append(f"stages  {recipe.parallel.schedule}, with blocks {blocks}")
    lines += _idle_settings(recipe.optimizer, inputs.sampler.last_step(0, 0))
    for origins, one in zip(inputs.origins, (inputs.corpus, inputs.eval_corpus), strict=True):
        if origins and one is not None:
            lines += _what_is_left_out(inputs, origins, one)
    return "\n".join(lines)


def of_model_and_data(inputs: Inputs) -> list[str]:
    recipe, model, corpus = inputs.recipe, inputs.model, inputs.corpus
    trained = model.num_parameters(only_trainable=True)
    adapted = f"of which {trained:,} are trained, " if recipe.model.freeze else ""
    if lora.has_adapters(model):
        adapted = f"of which LoRA trains {trained:,}, "
    steps = inputs.sampler.last_step(0, 0)
    epochs = recipe.train.epochs or inputs.epochs_in(steps * recipe.train.global_batch)
    name, kind = inputs.source.name, f"{'random ' * inputs.source.is_random}parameters"
    if commit := inputs.source.commits.get(name):
        name += f" at {commit[:12]}"
    return [
        f"model   {name}: {model.num_parameters():,} {kind}, "
        f"{adapted}computing in {str(inputs.dtype).removeprefix('torch.')}",
        *(
            [f"base    frozen linear layers in {recipe.model.quantize}"]
            if recipe.model.quantize
            else []
        ),
        *([f"frozen  {listed(recipe.model.freeze)}"] if recipe.model.freeze else []),
        f"data    {_counts(corpus)}; {steps} steps are {epochs:.2f} epochs",
        *_shares(inputs, epochs),
        *([f"eval    {_counts(inputs.eval_corpus)}"] if inputs.eval_corpus else []),
    ]


def samples(inputs: Inputs) -> str:
    """The first documents, with what the loss is on in «». Each weighted source shows one."""
    corpus = inputs.corpus
    documents = documents_in(corpus.take(range(min(len(corpus), _SAMPLES))))[:_SAMPLES]
    if weights_of(inputs.origins.training):
        *firsts, _ = itertools.accumulate((one.rows for one in corpus.summary.sources), initial=0)
        documents = [documents_in(corpus.take([first]))[0] for first in firsts]
    if corpus.summary.picture_rows and not any(map(_has_picture, documents)):
        of_row = documents_in(corpus.take(corpus.summary.picture_rows[:1]))
        documents.append(next(filter(_has_picture, of_row)))
    lines = ["samples, with the loss on what is in «»"]
    for document in documents:
        tokens = _with_short_pictures(document, inputs)
        # A text is learnt whole, though nothing predicts its first token.
        if len(tokens) > 1 and all(token & LABELLED for token in tokens[1:]):
            tokens[0] |= LABELLED
        text = ""
        for is_label, run in itertools.groupby(tokens[:_SAMPLE_TOKENS], LABELLED.__and__):
            words = inputs.source.tokenizer.decode([token & ID_BITS for token in run])
            text += f"«{words}»" if is_label else str(words)
        more = " ..." if len(tokens) > _SAMPLE_TOKENS else ""
        lines.append(f"  {json.dumps(text, ensure_ascii=False)}{more}")
        lines += _pictures_of(document, corpus)
    return "\n".join(lines)


def _has_picture(document: torch.Tensor) -> bool:
    return bool((document & PICTURE).any())


def _with_short_pictures(document: torch.Tensor, inputs: Inputs) -> list[int]:
    """One image token stands for each run of them."""
    if inputs.pictures is None:
        return document.tolist()
    is_picture = document & PICTURE != 0
    is_repeat = is_picture & (document == document.roll(1))
    return document.masked_fill(is_picture, inputs.pictures.processor.token)[~is_repeat].tolist()


def _pictures_of(document: torch.Tensor, corpus: Corpus) -> Iterator[str]:
    if (table := corpus.pictures) is not None:
        for path, (width, height), tokens in map(table.entry, pictures_in(document, table)):
            where = "in the record" if path is None else printable(str(path)).replace("\n", "\\n")
            yield f"picture {where}: {width} x {height} pixels, {tokens} tokens"


def _counts(corpus: Corpus) -> str:
    summary = corpus.summary
    longer = f" ({summary.long_rows:,} longer, up to {summary.longest:,})"
    of_pictures = f", {summary.picture_tokens:,} of pictures" * (summary.picture_tokens > 0)
    return (
        f"{summary.tokens:,} tokens ({summary.labels:,} labelled{of_pictures}) of "
        f"{summary.documents:,} "
        f"documents in {summary.rows:,} rows of {summary.seq_len}{longer * (summary.long_rows > 0)}"
    )


def _shares(inputs: Inputs, epochs: float) -> Iterator[str]:
    """Says how much of the run's tokens or rows each source gives, if there are several."""
    origins, sources = inputs.origins.training, inputs.corpus.summary.sources
    is_weighted = weights_of(origins) is not None
    mixture = inputs.sampler.mixture
    parts = mixture.shares if is_weighted else [source.tokens for source in sources]
    for origin, source, part in zip(origins, sources, parts, strict=True) if origins[1:] else ():
        passes = epochs * mixture.epoch_rows * part / source.rows if is_weighted else epochs
        yield (
            f"source  {part / sum(parts):.1%} from {origin.path}: {source.tokens:,} tokens of "
            f"{source.documents:,} documents, seen {passes:.2f} times"
        )


def _idle_settings(settings: Optimizer, steps: int) -> Iterator[str]:
    """These are not refused, since an override for a short trial often brings them about."""
    if settings.warmup > steps:
        yield (
            f"warning optimizer.warmup is {settings.warmup} steps and the run has {steps}, so the "
            "rate never reaches optimizer.lr; give a fraction, such as 0.05"
        )
    if settings.schedule == "constant" and settings.min_lr > 0:
        yield "warning optimizer.min_lr does nothing, since optimizer.schedule is constant"
    if settings.schedule != "wsd" and settings.decay != Optimizer().decay:
        yield "warning optimizer.decay does nothing, since optimizer.schedule is not wsd"


def _what_is_left_out(inputs: Inputs, origins: list[DataSource], corpus: Corpus) -> Iterator[str]:
    summary, settings = corpus.summary, inputs.recipe.data
    for count, fate in ((summary.dropped, "dropped"), (summary.truncated, "truncated")):
        if count:
            which = f"{count:,} record(s) of {names_of(origins)}"
            yield f"note    {which} over {settings.max_len:,} tokens are {fate}"
    for origin, source in zip(origins, summary.sources, strict=True):
        path = origin.path
        if source.is_cut_short:
            yield f"note    only the first {settings.limit:,} record(s) of {path} are read"
        if names := listed(f'"{name}"' for name in source.passed_over):
            yield (
                f'note    {path} has "text", which is learnt whole, so {names} are not read; to '
                "read them instead, set data.columns to {text: null}"
            )
        if names := listed(file.name for file in origin.left_out):
            yield (
                f"note    training and evaluation share no file, so {path} is read without {names}"
            )
        others = skipped_files(path, inputs.recipe.is_written_by_run)
        others = [f for f in others if not (corpus.pictures and f.suffix.lower() in SUFFIXES)]
        if names := listed(str(file.relative_to(path)) for file in others):
            yield f"warning files of no known kind in {path} are not read: {names}"
