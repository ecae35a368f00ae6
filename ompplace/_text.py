"""Turning values into text that is safe and pleasant to print."""


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def unquoted(text: str) -> str:
    """Without the quotes and the carriage return that an env file may leave on a value."""
    return text.strip().strip("'\"").strip()


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun if number == 1 else plural(noun)}"


def plural(noun: str) -> str:
    return noun + ("ren" if noun == "child" else "es" if noun.endswith("s") else "s")


def either(words: list[str] | tuple[str, ...]) -> str:
    return f"{', '.join(words[:-1])} or {words[-1]}"


def brief(value: object, limit: int = 60) -> str:
    """A long CPU list, cut at a comma."""
    text = str(value)
    return text if len(text) <= limit else text[: limit - 3].rpartition(",")[0] + ",..."


def shortened(text: str, limit: int) -> str:
    """Cut in the middle, since titles and paths often differ only at their ends."""
    return text if len(text) <= limit else f"{text[: limit // 2 - 2]}...{text[limit // 2 + 1 - limit :]}"


def byte_size(size: int) -> str:
    if size >= 1 << 30:
        return f"{size / (1 << 30):.{0 if size >= 10 << 30 else 1}f} GiB"
    return f"{size / (1 << 20):.0f} MiB"


def shell_word(text: str) -> str:
    """`text` as one word of any POSIX shell, with nothing in it that a terminal would act on."""
    if text and text.isascii() and all(letter.isalnum() or letter in "_@%+=:,./-" for letter in text):
        return text
    pieces = []
    for letter in text:
        if letter == "'":
            pieces.append("'\\''")
        elif letter.isprintable() or letter == "\n":  # $(...) would swallow a newline
            pieces.append(letter)
        else:
            octal = "".join(f"\\{byte:03o}" for byte in letter.encode(errors="surrogateescape"))
            pieces.append(f"'\"$(printf '{octal}')\"'")
    return f"'{''.join(pieces)}'"
