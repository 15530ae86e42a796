"""Masking tokens and passwords in a command line, before it is stored."""

import re

MASK = "***"
_NAME = (
    r"[\w.-]*(?:token|secret|password|passwd|"
    r"(?:api|access|wandb|comet|neptune|openai|private)[_-]?key|credentials?|auth)"
)
_HARMLESS = re.compile(r"(?:pad|eos|bos|unk|sep|cls|mask|max|per|special)[_-]token$", re.IGNORECASE)
_FLAG = re.compile(rf"--?{_NAME}", re.IGNORECASE)
_ASSIGNED = re.compile(
    rf"(?<![\w.-])(--?{_NAME}(?= +[^-])|{_NAME}(?==))([= ]+)('[^']*'|\"[^\"]*\"|[^\s&;]+)", re.IGNORECASE
)
_BY_SHAPE = re.compile(
    r"\b(?:hf_[A-Za-z0-9]{20,}|sk-[\w-]{20,}|gh[pousr]_\w{20,}|github_pat_\w{20,}|wandb_v1_\w{20,}|AKIA[A-Z0-9]{16})"
    r"|(?<=Bearer )[\w.~+/=-]+"
)
_IN_URL = re.compile(r"(://[^/\s:@]*:)[^/\s@]+@")


def masked(command: list[str]) -> list[str]:
    words = []
    for before, word in zip(["", *command], command, strict=False):
        follows_flag = _FLAG.fullmatch(before) and not _HARMLESS.search(before) and not word.startswith("--")
        words.append(MASK if follows_flag else masked_text(word))
    return words


def masked_text(text: str) -> str:
    text = _ASSIGNED.sub(lambda m: m[0] if _HARMLESS.search(m[1]) else f"{m[1]}{m[2]}{MASK}", text)
    return _IN_URL.sub(rf"\1{MASK}@", _BY_SHAPE.sub(MASK, text))


def program_only(line: str) -> str:
    """A shell's line without its arguments. A webhook's address is a secret that has no shape to tell by."""
    program, *rest = line.split() or [""]
    if not re.fullmatch(r"[\w./~+-]+", program):
        return MASK
    return f"{program} {MASK}" if rest else program
