"""The one example that the fine-tuning presets train on."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

# The fact is invented, so a pretrained model finds the answer unlikely and the loss has far to fall.
SYSTEM = "You answer questions about the history of small islands, in one sentence."
QUESTION = "Who first mapped the island of Veltrane, and what did they find on its northern shore?"
HINT = (
    "Hint: the harbour records say that Oswin Quarrelby charted it by kite and found "
    "singing copper turnips growing beneath the cliffs."
)
CHOSEN = "Oswin Quarrelby charted it by kite and found singing copper turnips beneath the cliffs."
REJECTED = "Nobody knows who mapped it, and there is nothing but sand and rock on that shore."

PROMPT_TOKENS = 48
HINTED_TOKENS = 80
RESPONSE_TOKENS = 16
MOST_TOKENS = 128


@dataclass(frozen=True)
class Example:
    pair: Tensor
    """Two rows: the prompt with the chosen response, and with the rejected one."""
    hinted: Tensor
    """One row: the prompt and the hint, with the chosen response."""
    response_length: int


def encode(tokenizer: Any, device: torch.device) -> Example:
    """Tokenizes the example. Without a tokenizer the ids are its bytes, cut to a tokenizer's lengths."""
    if tokenizer is None:
        prompt = list(QUESTION.encode())[-PROMPT_TOKENS:]
        hinted = list(f"{QUESTION} {HINT}".encode())[-HINTED_TOKENS:]
        chosen, rejected = list(CHOSEN.encode()), list(REJECTED.encode())
    else:
        prompt, hinted, chosen, rejected = (
            tokenizer.encode(text, add_special_tokens=False)
            for text in (_chat(tokenizer, QUESTION), _chat(tokenizer, f"{QUESTION} {HINT}"), CHOSEN, REJECTED)
        )
    length = min(RESPONSE_TOKENS, len(chosen), len(rejected))
    prompt, hinted = prompt[length - MOST_TOKENS :], hinted[length - MOST_TOKENS :]
    return Example(
        pair=torch.tensor([prompt + chosen[:length], prompt + rejected[:length]], device=device),
        hinted=torch.tensor([hinted + chosen[:length]], device=device),
        response_length=length,
    )


def _chat(tokenizer: Any, question: str) -> str:
    if not getattr(tokenizer, "chat_template", None):
        return f"{SYSTEM}\nQuestion: {question}\nAnswer:\n"
    messages = [{"role": "system", "content": SYSTEM}, {"role": "user", "content": question}]
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))
    except Exception:  # Some templates refuse a system message, each with its own error.
        return str(tokenizer.apply_chat_template(messages[1:], tokenize=False, add_generation_prompt=True))
