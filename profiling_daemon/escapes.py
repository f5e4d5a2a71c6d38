"""Shows others' text as it is, in a terminal or on a page."""


def printable(text: object) -> str:
    """The text with its control and direction characters turned into visible escapes."""
    written = str(text)
    if written.isprintable():
        return written
    return "".join(
        character if character.isprintable() else character.encode("unicode_escape").decode()
        for character in written
    )
