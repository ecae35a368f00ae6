"""Takes whatever may be a secret out of a command or a title, since people post reports in public."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

HIDDEN = "SECRET"

# vLLM's --max-num-batched-tokens and --tokenizer are no secrets, and nor is --author.
_MARK = r"secret|passw|passphrase|credential|api.?key|token(?!iz|is)|bearer|cookie|authoriz|authent|webhook"
_SHORT_MARKS = {"key", "keys", "pass", "pw", "pwd", "auth", "dsn", "sig", "signature", "pat", "jwt", "sas"}
_MARKED = re.compile(_MARK, re.IGNORECASE)
_NAME_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_NAMED = re.compile(r"(-{0,2}[\w.+-]+)=(.*)", re.DOTALL)
_OPTION = re.compile(r"--[a-z][\w.-]{0,60}(=.*)?|--|-[a-zA-Z]{1,2}[0-9]?", re.DOTALL)
_SETTING_IN_TEXT = re.compile(r"(?<![\w-])([\w-]+)[\"'\\]*\s*[=:]|(?<!\S)(-[\w-]+)")
_NUMBER = re.compile(r"[0-9]{1,6}[kKmM]?")
_LOGIN = re.compile(r"^((?:[^\s@]*://)?)(?:(?<=://)|(?=[^\s@]*[:/]))[^\s]*@", re.DOTALL)
_QUERY = re.compile(r"(://[^?#;]*[?#;]).+", re.DOTALL)
_ISSUED = re.compile(
    r"(?<![A-Za-z0-9])(?:sk-|sk_|hf_|gh[opsu]_|github_pat_|glpat-|xox.-|AKIA|ASIA|AIza|eyJ)[\w-]{8}"
    r"|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-"
)
_LONG_RUN = re.compile(r"[A-Za-z0-9]{16,}")
# As in mysql, curl and redis-cli. These mean other things too, so numbers and files after them stay.
_LOGIN_OPTIONS = ("-p", "-P", "-a", "-k")
_USER_OPTIONS = ("-u", "-U", "--user")


def without_secrets(
    words: Sequence[str], is_file: Callable[[str], bool] = lambda _: False, is_known: bool = False
) -> list[str]:
    """A word that `is_file` is spared the guesses from its looks. No known program has _LOGIN_OPTIONS."""
    shown, before, follows_secret_name = [], "", False
    for word in words:
        is_option = bool(_OPTION.fullmatch(word))
        is_count = bool(_NUMBER.fullmatch(word))
        if follows_secret_name and not is_option and not (is_count and before.endswith("tokens")):
            shown.append(HIDDEN)  # and those after it: an option may take several keys
            continue
        is_login = before in _LOGIN_OPTIONS or (before in _USER_OPTIONS and ":" in word)
        is_login = is_login and not (is_known or is_option or is_count or is_file(word))
        shown.append(HIDDEN if is_login else _word(word, is_file))
        before, follows_secret_name = word, _announces_secret(word)
    return shown


def _is_secret_name(name: str) -> bool:
    parts = {part.lower() for part in _NAME_PART.findall(name)}
    return bool(_MARKED.search(name) or parts & _SHORT_MARKS) or name.lower().endswith(("key", "pass", "pwd"))


def _announces_secret(word: str) -> bool:
    is_name = word.startswith("-") or word.endswith(":") or bool(re.fullmatch(f"(?i){_MARK}|password", word))
    return is_name and "=" not in word and _is_secret_name(word)


def _word(word: str, is_file: Callable[[str], bool]) -> str:
    if named := _NAMED.fullmatch(word):
        name, value = named.groups()
        is_count = name.endswith("tokens") and _NUMBER.fullmatch(value)
        is_secret = (_is_secret_name(name) and not is_count) or name in (*_LOGIN_OPTIONS, *_USER_OPTIONS)
        return f"{name}={HIDDEN if is_secret else _text(value, is_file)}"
    if word[:2] in ("-p", "-u") and not _OPTION.fullmatch(word) and not _NUMBER.fullmatch(word[2:]):
        return word[:2] + HIDDEN
    is_plain_option = re.fullmatch(r"--[a-z][\w.-]*", word) and not _looks_random(word)
    return word if is_plain_option else _text(word, is_file)


def _text(text: str, is_file: Callable[[str], bool]) -> str:
    """A value, which may be a URL, a header, JSON or a whole script."""
    if is_file(text):
        return text
    if len(text.split()) > 1:
        words = text.split()
        if _MARKED.search(text) or without_secrets(words, is_file) != words:
            return HIDDEN
    text = _QUERY.sub(rf"\1{HIDDEN}", _LOGIN.sub(rf"\1{HIDDEN}@", text))
    names = (name or option for name, option in _SETTING_IN_TEXT.findall(text.replace(HIDDEN, "")))
    return HIDDEN if any(map(_is_secret_name, names)) or _looks_random(text) else text


def _looks_random(text: str) -> bool:
    def changes_often(run: str) -> bool:
        kinds = [(letter.isdigit(), letter.isupper()) for letter in run]
        return sum(map(tuple.__ne__, kinds, kinds[1:])) >= (5 if re.search("[0-9]", run) else 0.45 * len(run))

    return bool(_ISSUED.search(text)) or any(map(changes_often, _LONG_RUN.findall(text)))
