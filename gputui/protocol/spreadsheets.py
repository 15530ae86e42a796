"""The rule for text in the CSV files that the probe and the viewer write."""


def not_a_formula(text: str) -> str:
    """Adds an apostrophe to text that a spreadsheet would run as a formula."""
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
