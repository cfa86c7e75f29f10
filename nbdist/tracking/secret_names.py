"""Decides from a name, such as a parameter's or a variable's, whether its value is a secret."""

import functools
import re
from typing import Literal

type _NameKind = Literal["secret", "secret or path", "ambiguous", "key"]

_OWNERS = (
    "api|access|auth|secret|account|client|service|app|admin|license|subscription"
    "|hf|hub|huggingface|github|gitlab|gh|wandb|comet|openai|anthropic|aws|azure|slack"
)
_TOKENIZER_ROLES = (
    "pad|padding|bos|eos|sos|eot|unk|oov|sep|cls|mask|blank|start|end|stop|special|image|audio"
    "|video|placeholder|initializer|delimiter|prefix|suffix|class|instance|per|first|last|next"
)
# Each matches the end of a name in snake case, and the first match decides.
_PATTERNS_BY_KIND: dict[_NameKind, str] = {
    "secret or path": r"(?:pwd|credentials?|private_?key|ssh_key)$",
    "secret": rf"""(?x) (?: password | passwd | passphrase | secret | api_?key ) s?$
        | (?:^|_) (?: (?:{_OWNERS}|signing|encryption|master) _?key
            | (?:{_OWNERS}|refresh|bearer|session|oauth|bot) _?token
            | (?:db|database|pg|mysql|redis|smtp|ftp|proxy|user|admin) _?(?:pass|pw)
            | authorization ) $""",
    "ambiguous": rf"^(?!(?:.*_)?(?:{_TOKENIZER_ROLES})_token$).*token$|(?:^|_)(?:auth|cookie|pw)$",
}
_QUALIFIER = r"_(?:prod|dev|staging|read|write)$"  # as in HF_TOKEN_WRITE
_COUNT_OR_FLAG = r"(?:n|num|max|min|has|use)_(?:secret|password)s?$"
_KEYWORDS = "pass", "pw", "secret", "key", "token", "credential", "auth", "cookie"
_PLACEHOLDER = r"(?:\w+ )?(?:\$?\{[^{}]*\}|\$[A-Z_]+|\$\(.*|%s|%\(\w+\)s|<[\w -]+>)|\.\.\.|\s*"
_PLAIN_WORD = r"[A-Za-z][a-z]{0,14}|[\d.]+"


def is_secret_name(name: str) -> bool:
    """Whether any value of `name` is a secret, as for "db_password" but not for "token"."""
    return _classify_name(name) == "secret"


def may_be_secret_name(name: str) -> bool:
    return _classify_name(name) is not None


def is_secret_value(name: str, value: str) -> bool:
    """Whether `name` makes `value` a secret. `token="the"` and `PWD="/home"` are not."""
    if not (kind := _classify_name(name)) or is_placeholder(value):
        return False
    if kind == "key" and re.fullmatch(r"[a-z_./-]+", value):  # of a dict, not of a service
        return False
    if kind in ("ambiguous", "key"):
        return resembles_credential(value)
    return kind == "secret" or not re.match(r"[~.]*/|\S+\.(?:json|pem)$", value)


def is_placeholder(value: str) -> bool:
    """Whether `value` only refers to a secret, as "Bearer {token}" and "$HF_TOKEN" do."""
    return bool(re.fullmatch(_PLACEHOLDER, value))


def resembles_credential(value: str) -> bool:
    """False for a word, a number and a tokenizer's markup."""
    return bool(re.fullmatch(r"(?a)[\w.+/=:~%@!#$-]{8,}", value)) and not is_plain_word(value)


def is_plain_word(value: str) -> bool:
    return bool(re.fullmatch(_PLAIN_WORD, value))


def contains_keyword(text: str, keywords: tuple[str, ...] = _KEYWORDS) -> bool:
    """Ignores the case of `text`. Each secret name contains one of the default `keywords`."""
    return any(map(text.lower().__contains__, keywords))


@functools.lru_cache(maxsize=4096)
def _classify_name(name: str) -> _NameKind | None:
    if not contains_keyword(name):
        return None
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)  # ignores digits and separators
    snake_case = re.sub(_QUALIFIER, "", "_".join(words).lower())
    if re.match(_COUNT_OR_FLAG, snake_case):
        return None
    kinds = (kind for kind, pattern in _PATTERNS_BY_KIND.items() if re.search(pattern, snake_case))
    return next(kinds, "key" if name.endswith("_KEY") else None)
