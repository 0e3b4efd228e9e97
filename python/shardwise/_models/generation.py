"""Generates text with a model's folder, a few words at a time."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import transformers

from shardwise._models.files import remote_code
from shardwise._models.loading.source import Source, embeddings_of, stop_ids_of
from shardwise._models.structure import describe

_LEAST_TEMPERATURE = 1e-5  # Dividing logits by less could overflow.


class Generator:
    """Runs stock transformers on one device, so that it answers as the folder will anywhere."""

    def __init__(self, source: Source, device_type: str) -> None:
        assert source.repository is not None
        self.source, self.tokenizer = source, source.tokenizer
        on_meta = source.build_on_meta()
        self.context = describe(on_meta).context_length
        options = {"revision": source.repository.revision, "trust_remote_code": source.trusts_code}
        problem = f"cannot load the model '{source.name}'"
        with remote_code.loading(problem, source.name, source.trusts_code, remote_code.OPTION):
            model: Any = source.auto_class.from_pretrained(source.name, **options)
            # transformers loads adapters itself only if they lie in the model's folder.
            if source.adapter and (adapters := source.adapter.repository) != source.repository:
                from peft import PeftModel

                size = len(on_meta.get_parameter(embeddings_of(on_meta)))  # It may have grown.
                model.resize_token_embeddings(size, mean_resizing=False)
                model = PeftModel.from_pretrained(model, adapters.name, revision=adapters.revision)
            self._model = model.to(device_type).eval()
        self.stop_ids = stop_ids_of(model)

    def stream(
        self,
        prompt: Mapping[str, torch.Tensor],
        show: Callable[[str], None],
        stop_ids: Collection[int],
        most_tokens: int,
        temperature: float | None,
    ) -> None:
        """Calls `show` with each new piece of text. By default it samples as the model says.

        The `prompt` has `input_ids`, and what a processor has made of any pictures.
        """
        options: dict[str, Any] = {"max_new_tokens": most_tokens, "num_beams": 1}
        if temperature is not None:
            is_sampled = temperature >= _LEAST_TEMPERATURE
            options |= {"do_sample": is_sampled, "temperature": temperature if is_sampled else 1.0}
        if stop_ids:
            options |= {"eos_token_id": list(stop_ids), "pad_token_id": min(stop_ids)}
        inputs = (
            transformers.BatchFeature(dict(prompt)).to(self._model.dtype).to(self._model.device)
        )
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        self._model.generate(
            **inputs, streamer=_Streamer(self.tokenizer, show, stop_ids), **options
        )


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, show: Callable[[str], None], stop_ids: Collection[int]):
        super().__init__(tokenizer, skip_prompt=True, skip_special_tokens=True)
        self._show, self._stop_ids = show, stop_ids

    def put(self, value: torch.Tensor) -> None:
        # A stop token need not be a special one, which decoding would leave out.
        if self.next_tokens_are_prompt or int(value) not in self._stop_ids:
            super().put(value)  # type: ignore[no-untyped-call]

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self._show(text)
