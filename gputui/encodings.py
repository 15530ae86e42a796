"""Text files as Windows and spreadsheets save them."""

import codecs


def encoding_of(start: bytes) -> str:
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    head = start[:200]
    if len(head) > 8 and not any(head[1::2]) and all(head[::2]):
        return "utf-16-le"
    return "utf-8-sig"
