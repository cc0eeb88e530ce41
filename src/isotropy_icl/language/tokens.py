"""Tokenising a context and what follows it as one text, without doing the context many times."""

from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from isotropy_icl.errors import InputError

# A continuation is tokenised behind this many characters of its context. The result is used only
# if those agree with the whole context on a margin of tokens before the first one that changed.
_TAIL_CHARACTERS = 48
_MARGIN = 3

# Many chat templates print the date, and scores would drift with it. Templates are given data but
# no functions, so a macro replaces their clock. The day is Llama 3's default.
_DATE = {f"%{c}": datetime(2024, 7, 26).strftime(f"%{c}") for c in "aAbBcdDeFHIjmMpSTxXyYzZ"}
_FIXED_CLOCK = (
    "{% macro strftime_now(format) %}{{ format | replace('%-m', '7') | replace('%-', '%')"
    + "".join(f" | replace({code!r}, {text!r})" for code, text in _DATE.items())
    + " }}{% endmacro %}\n"
)


class Query(NamedTuple):
    """A query's tokens. Each text is the context's first ``kept`` tokens, then its own."""

    context: list[int]
    kept: int
    prompt: list[int]  # of context + query
    labelled: list[list[int]]  # of context + query + label, for each label

    @property
    def length(self) -> int:
        """The most tokens that the model must read: a label's last is only predicted."""
        return self.kept + max(map(len, self.labelled)) - 1


def common_prefix(first: Sequence[int], second: Sequence[int]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


class Encoder:
    """A model's tokeniser, with its start token or its chat template."""

    def __init__(self, tokenizer: Any, chat_template: bool) -> None:
        if chat_template and not tokenizer.chat_template:
            raise InputError(
                f"The model {tokenizer.name_or_path!r} has no chat template. "
                "Set chat_template to false."
            )
        self.tokenizer, self.chat_template = tokenizer, chat_template
        # Only the special tokens that go before a text: an end token would cut the prompt short.
        marked, (plain,) = tokenizer("a")["input_ids"], self._encode(["a"])
        self.start = [] if chat_template or not plain else marked[: marked.index(plain[0])]

    def encode(
        self, context: str, queries: Sequence[str], labels: Sequence[str]
    ) -> Iterator[Query]:
        """Tokenise each ``context + query + label`` jointly, since a token may span a join."""
        if self.chat_template:
            context = self._as_chat(context)
        tail = context[-_TAIL_CHARACTERS:]
        whole, short = self._encode([context, tail])
        agreed = common_prefix(whole[::-1], short[::-1])
        tokens = self.start + whole
        for query in queries:
            endings = [query + label for label in ("", *labels)]
            for text, known in ((tail, short), (context, whole)):
                joined = self._encode([text + ending for ending in endings])
                shared = min(common_prefix(known, each) for each in joined)
                changed = len(known) - shared
                if text == context or changed + _MARGIN <= agreed:
                    break
            prompt, *labelled = (each[shared:] for each in joined)
            yield Query(tokens, len(tokens) - changed, prompt, labelled)

    def word_tokens(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's tokens as it stands in a prompt, at the start of a line."""
        return self.tokens_after("a\n", words)

    def tokens_after(self, opening: str, texts: Sequence[str]) -> list[list[int]]:
        """Each text's tokens when it follows ``opening``."""
        before, *joined = self._encode([opening, *(opening + text for text in texts)])
        return [tokens[common_prefix(before, tokens) :] for tokens in joined]

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self.tokenizer(
            texts, add_special_tokens=False, return_attention_mask=False, verbose=False
        )["input_ids"]

    def _as_chat(self, context: str) -> str:
        """The context is the user's turn, so a query opens the reply and a label goes on."""
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": "user", "content": context}],
                chat_template=_FIXED_CLOCK + self.tokenizer.get_chat_template(),
                tokenize=False,
                add_generation_prompt=True,
                date_string="26 Jul 2024",
                enable_thinking=False,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise InputError(
                f"The chat template of {self.tokenizer.name_or_path!r} fails on one turn of a "
                f"user: {error}. Set chat_template to false."
            ) from error
