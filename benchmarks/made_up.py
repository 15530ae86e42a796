"""Makes up what the scripts in benchmarks/scripts would download: made_up.py FOLDER [--tiny].

The files have the formats and about the sizes of the real ones, and enough of a pattern for a loss to fall.
With --tiny, the language models and the data are small enough for a CPU.
"""

import json
import os
import struct
import sys
from pathlib import Path

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
QWEN = {
    "model_type": "qwen2",
    "architectures": ["Qwen2ForCausalLM"],
    "vocab_size": 151_936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
    "max_position_embeddings": 32_768,
    "rope_theta": 1e6,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 2,
}
LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 32_000,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_hidden_layers": 22,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
}
TINY = {
    "vocab_size": 4000,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]


def word(number: int) -> str:
    rest, last = divmod(number, len(SYLLABLES))
    return (word(rest) if rest else "") + SYLLABLES[last]


def token_stream(length: int, vocabulary: int, seed: int) -> np.ndarray:
    """Tokens that follow Zipf's law, of which every other one follows from the one before."""
    weights = 1 / np.arange(1, vocabulary + 1)
    tokens = np.random.default_rng(seed).choice(vocabulary, length, p=weights / weights.sum())
    tokens[1::2] = (7 * tokens[:-1:2] + 3) % vocabulary
    return tokens


def write_lines(path: Path, lines: list[str]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n")


def mnist(folder: Path, tiny: bool) -> None:
    random, raw = np.random.default_rng(0), folder / "MNIST" / "raw"
    raw.mkdir(parents=True)
    strokes = np.kron(random.random((10, 7, 7)) < 0.3, np.ones((4, 4))).astype("uint8")
    for split, size in {"train": 256 if tiny else 60_000, "t10k": 128 if tiny else 10_000}.items():
        digits = random.integers(10, size=size, dtype="uint8")
        images = strokes[digits] * random.integers(256, size=(size, 28, 28), dtype="uint8")
        labels = np.where(random.random(size) < 0.05, random.permutation(digits), digits)
        header = struct.pack(">4i", 2051, size, 28, 28)
        (raw / f"{split}-images-idx3-ubyte").write_bytes(header + images.tobytes())
        (raw / f"{split}-labels-idx1-ubyte").write_bytes(struct.pack(">2i", 2049, size) + labels.tobytes())


def photos(folder: Path, tiny: bool) -> None:
    """As many as Imagenette has, of ImageNet's size. Most are links to a few files."""
    random = np.random.default_rng(0)
    for label in range(2 if tiny else 10):
        tint, originals = random.integers(150, size=3), []
        for split, count in {"train": 2 if tiny else 947, "val": 1 if tiny else 392}.items():
            place = folder / "photos" / split / f"class{label}"
            place.mkdir(parents=True)
            for number in range(count):
                path = place / f"{number}.jpg"
                if len(originals) < 10:
                    pixels = (random.integers(100, size=(120, 160, 3)) + tint).astype("uint8")
                    Image.fromarray(pixels).resize((500, 375)).save(path, quality=90)
                    originals.append(path)
                else:
                    os.link(originals[number % 10], path)


def texts(folder: Path, tiny: bool) -> None:
    """Words with the vocabulary of WikiText-2, and as many characters as Shakespeare's plays."""
    words = [word(number) for number in range(500 if tiny else 33_277)]
    for seed, (split, lines) in enumerate(
        {"train": 60 if tiny else 7000, "valid": 20 if tiny else 700}.items()
    ):
        tokens = token_stream(49 * lines, len(words), seed)
        if split == "train":
            tokens[np.random.default_rng(0).permutation(len(tokens))[: len(words)]] = range(len(words))
        rows = [" ".join(words[token] for token in row) for row in tokens.reshape(lines, 49)]
        write_lines(folder / "words" / f"{split}.txt", rows)
    (folder / "characters").mkdir()
    for seed, (split, size) in enumerate({"train": 1_000_000, "val": 110_000}.items()):
        token_stream(size, 65, seed).astype("uint16").tofile(folder / "characters" / f"{split}.bin")


def llama(folder: Path, tiny: bool) -> None:
    config = LLAMA | TINY | {"max_position_embeddings": 64} if tiny else LLAMA
    write_lines(folder / "llama" / "config.json", [json.dumps(config)])
    token_stream(4_000_000, config["vocab_size"], 0).astype("uint16").tofile(folder / "llama" / "tokens.bin")


def qwen(folder: Path, tiny: bool) -> None:
    """The model's configuration and a tokenizer in which a word is a token, with chats of 100 to 600."""
    words = [word(number) for number in range(2000)]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=TINY["vocab_size"],
        special_tokens=["<|endoftext|>", "<|im_start|>", "<|im_end|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([" " + " ".join(words), "user", "assistant"], trainer)
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    write_lines(folder / "qwen" / "config.json", [json.dumps(QWEN | TINY if tiny else QWEN)])
    write_lines(folder / "qwen" / "tokenizer.json", [tokenizer.to_str()])
    write_lines(folder / "qwen" / "tokenizer_config.json", [json.dumps(settings)])
    (folder / "qwen" / "chat_template.jinja").write_text(CHAT_TEMPLATE)

    random, stream = np.random.default_rng(0), [words[token] for token in token_stream(100_000, 2000, 0)]

    def turn(role: str, length: int) -> list[dict[str, str]]:
        start = random.integers(len(stream) - length)
        return [{"role": role, "content": " ".join(stream[start : start + length])}]

    chats, preferences = [], []
    for length in random.integers(88, 588, size=64 if tiny else 2000):
        asked = int(length * random.uniform(0.1, 0.5))
        prompt, answer = turn("user", asked), turn("assistant", length - asked)
        chats.append({"messages": prompt + answer})
        worse = turn("assistant", int((length - asked) * random.uniform(0.4, 1)))
        preferences.append({"prompt": prompt, "chosen": answer, "rejected": worse})
    write_lines(folder / "chats.jsonl", [json.dumps(chat) for chat in chats])
    write_lines(folder / "preferences.jsonl", [json.dumps(pair) for pair in preferences[:1000]])


def make_up(folder: Path, tiny: bool = False) -> None:
    for make in (mnist, photos, texts, llama, qwen):
        make(folder, tiny)


if __name__ == "__main__":
    make_up(Path(sys.argv[1]), tiny="--tiny" in sys.argv)
