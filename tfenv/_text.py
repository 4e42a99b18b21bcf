"""Showing text that others chose."""


def printable(text: str) -> str:
    """Escape line breaks and terminal controls, so that the text prints as one harmless line."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
