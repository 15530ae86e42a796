"""Styled lines of text, and writing them to a plain terminal."""
