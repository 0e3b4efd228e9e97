"""A small tokenizer with a chat template, and messages for it."""

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

SPECIAL = ["</s>", "<|user|>", "<|bot|>", "<|tool|>", "<|end|>", "<|done|>", "<|call|>"]
WORDS = ["Colour: red", "Bot: red lamp\n\nUser: red"] * 9


def each_message(body, prompt="<|bot|>", start=""):
    return (
        f"{start}{{% for m in messages %}}{body}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{prompt}{{% endif %}}"
    )


ROLE = "{{ '<|bot|>' if m.role == 'assistant' else '<|user|>' }}"
CLOSED = each_message(ROLE + "{{ m.content }}<|end|>\n")


def user(content):
    return {"role": "user", "content": content}


def bot(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def tokenizer_with(template=None, kind="bytes"):
    inner = Tokenizer(models.BPE())
    if kind == "bytes":
        inner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        inner.decoder = decoders.ByteLevel()
    else:
        inner.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        inner.decoder = decoders.Metaspace(prepend_scheme="first")
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    options = {"special_tokens": SPECIAL, "initial_alphabet": alphabet, "show_progress": False}
    inner.train_from_iterator(WORDS, trainers.BpeTrainer(**options))
    return PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>", chat_template=template)
