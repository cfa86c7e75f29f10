"""Finds secrets in text: by their own format, or by the name to which they are assigned.

No pattern scans the same characters from more than a bounded number of starting points, so time
is linear in the text. PyPI's secret scanners are not used: detect-secrets and its forks lack the
tokens of model hubs and import an HTTP client, and CredSweeper needs an ONNX runtime.
"""

import bisect
import functools
import re
from collections.abc import Iterator

from .secret_names import (
    contains_keyword,
    is_placeholder,
    is_secret_value,
    may_be_secret_name,
    resembles_credential,
)

type Span = tuple[int, int]

_TOKEN_PREFIXES = (
    *("hf_", "api_org_", "wandb_v1_", "KGAT_", "sk-", "gsk_", "xai-", "pplx-", "r8_", "nvapi-"),
    *("ghp_", "gho_", "ghu_", "ghs_", "ghr_", "github_pat_", "glpat-", "npm_", "pypi-"),
    *("dckr_pat_", "dop_v1_", "AIza", "GOCSPX-", "ya29.", "xoxb-", "xoxp-", "xapp-"),
    *("sk_live_", "rk_live_"),
)
# Each match of `_FORMATS` contains one of these. Searching for them is ten times as fast.
_FORMAT_MARKERS = (
    *map(str.lower, _TOKEN_PREFIXES),
    *("akia", "asia", "dapi", "eyj", "bearer", "://", "slack", "-u", "auth", "login", "/t/"),
    *("sig", "key", "sshpass", "mysql"),
)
_LITERAL = r"""[bfr]?["']([^"'\n]++)["']"""
_ANY_LITERAL = r"""[bfr]?["'][^"'\n]*+["']"""
# In each alternative, the only group is the secret.
_FORMATS = rf"""(?x)
    (?<![\w-]) (?:
        # Unlike an identifier, a token has a long run with no separator, or a random case.
        ( (?:{"|".join(map(re.escape, _TOKEN_PREFIXES))})
          (?: (?<=hf_) (?= [A-Za-z\d]{{24}} ) (?! (?:[A-Z][a-z]{{2,15}})++ [A-Z]{{0,3}} \b )
            | (?<!hf_) (?= [\w-]{{0,60}}? (?: [a-z\d][A-Z] | [A-Za-z\d]{{20}} ) ) )
          [\w-]{{20,}} )
      | ( (?:AKIA|ASIA) [A-Z\d]{{16}} \b | dapi [a-f\d]{{32}} )
      | ( eyJ [\w-]{{8,}}+ \. [\w-]{{8,}}+ \. [\w-]*+ )  # a JSON Web Token
      | (?i:bearer) [ ]++ (?! [A-Za-z][a-z]{{0,14}} (?![\w~+/=-]) ) ( [\w.~+/=-]{{8,}} )
      | https?:// ( [\w-]{{20,}}+ ) (?= (?: : | :x-oauth-basic )? @ )  # a token as the user
      | hooks\.slack\.com/services/ ( [\w/]{{20,}} )
      | (?: wandb [ ]++ login (?: [ ]++ --relogin )?
          | ngrok [ ]++ (?: config [ ]++ add- )? authtoken )
        [ ]++ ["']? ( \w [\w-]{{19,}}+ )
      | (?: (?: sshpass | docker [ ]++ login (?: [ ] [^\n]{{0,100}}? )?? ) [ ] -p [ ]*+
          | mysql \w{{0,8}} (?: [ ] [^\n]{{0,100}}? )? [ ] -p ) ["']? ( [^\s"']++ )
      | (?: --user | -u ) [ =] ["']? [\w.@-]++ : (?!//|\d+\s) ( [^\s"']++ )
      | (?: auth \s*+=\s*+ | \w{{0,20}}Auth | login ) \( \s*+
        (?: {_ANY_LITERAL} | [\w.]++ ) \s*+,\s*+ {_LITERAL}
    )
    | :// [^\s/:"']*+ : (?!\d+[/?,]) ( (?: (?!://) [^\s"'] )+ ) @ (?!sha256:)
    | /t/ ( (?=[a-zA-Z_-]{{0,16}}+\d) [\w-]{{32,}}+ ) /  # in a conda channel's URL
    | [?&] (?: sig | key | [\w-]{{0,10}}[Ss]ignature ) = ( [\w%+/=-]{{16,}} )
    | PRIVATE [ ] KEY (?:[ ]BLOCK)? ----- (?<! END[ ]PRIVATE[ ]KEY----- )
      ( (?: (?!-----) [\s\S] )++ (?=-----END) | (?:\s|\\n)*+ [A-Za-z\d+/]{{40}} [\w+/=\n\\]*+ )
"""
_ASSIGNMENT = r"""(?x) (?<![\w-]) (?P<name> [\w-]++ ) (?:
    (?: \\?["'] \]? )? [ \t]*+ (?:
        (?: : [ \t]*+ [\w.\[\]| ]{1,30}+ )? (?P<equals> [=!:]?= ) | (?P<colon> : ) ) [ \t]*+
  | ["'] (?P<comma> (?: , \s*+ (?: type=str, \s*+ )? (?: default= )? | \) [ ] or [ ] ) )
  | (?P<space> [ \t]++ ) )"""
_QUOTED_VALUE = r"""(?x) (?: (?:SecretStr)? \( \s*+ )? [bfrBFR]{0,2} (?P<quote> \"{3}|'{3}|\\?["'] )
    (?P<value> (?: (?!(?P=quote)) (?: \\. | [\s\S] ) )*+ ) (?P=quote)?"""
_BARE_VALUE = r"""(?x) (?: (?i:bearer|basic|token) [ ]++ )?
    (?P<value> \$?\{ [^{}\s]*+ \} | (?!-) [^\s"'\\,;&)]++ )"""
_EXPRESSION = r"[A-Za-z_][\w.]*[(\[]|(?:self|args|cfg|config)\.|(?:None|True|False)\b"
# The parts of a cell that are not Python expressions: comments, magics, shell lines and strings.
_NON_CODE = r"""(?mx) \# .* | ^ [+-]? [ \t]*+  # a line of a patch begins with a sign
        (?: [!%] | export[ ] | [A-Z\d_]++ = (?=[\w+/=-]++\r?$) | \w++:[ ] (?=[\w-]*[\d-]\r?$) ) .*
    | (?P<quote> \"{3} | '{3} ) (?: (?!(?P=quote)) (?: \\. | [\s\S] ) )*+ (?P=quote)?
    | " (?: \\. | [^"\n] )*+ "? | ' (?: \\. | [^'\n] )*+ '?"""

_compile_pattern = functools.cache(re.compile)  # on first use, so that importing is fast


def find_formatted_secrets(text: str) -> Iterator[Span]:
    """Yields providers' tokens, passwords in URLs, bearer tokens and private keys."""
    if contains_keyword(text, _FORMAT_MARKERS):
        yield from _find_last_groups(_FORMATS, text)


def find_secret_arguments(source: str, function_patterns: list[str]) -> Iterator[Span]:
    """Yields the literal that is the first argument of `login`, or of one of those functions."""
    functions = "|".join([r"login|set_auth_token|HfFolder\.save_token", *function_patterns])
    pattern = rf"(?:{functions})\(\s*+(?:key\s*+=\s*+)?{_LITERAL}(?!\s*+,\s*+{_ANY_LITERAL})"
    return _find_last_groups(pattern, source)


def find_assigned_secrets(text: str, is_source: bool) -> Iterator[Span]:
    """Yields the values that follow secret names, as in `name="value"` and `--name value`.

    If `is_source`, an unquoted value in Python code is an expression, and so no secret.
    """
    if not contains_keyword(text):
        return
    non_code_offsets: list[int] = []  # each part's start, and then its end
    scanned_offset = 0
    for assignment in _compile_pattern(_ASSIGNMENT).finditer(text):
        name, start = assignment["name"], assignment.end()
        if start < scanned_offset or not may_be_secret_name(name):
            continue
        is_option_or_variable = name.startswith("--") or name.isupper()
        if assignment.lastgroup in ("comma", "space") and not is_option_or_variable:
            continue
        if is_source and not non_code_offsets:
            parts = _compile_pattern(_NON_CODE).finditer(text)
            non_code_offsets = [*(offset for part in parts for offset in part.span()), len(text)]
        index = bisect.bisect(non_code_offsets, start)
        is_code = is_source and index % 2 == 0 and not name.startswith("--")
        if match := _compile_pattern(_QUOTED_VALUE).match(text, start):
            is_closing_quote = index % 2 and non_code_offsets[index] == match.end("quote")
            if is_closing_quote:  # as in input("password: ")
                continue
            is_literal = not (assignment["comma"] and re.fullmatch(r"[A-Z]+_\w+", match["value"]))
        elif not assignment["comma"] and (
            match := _compile_pattern(_BARE_VALUE).match(text, start)
        ):
            is_literal = _is_bare_literal(assignment, match, is_code)
        else:
            continue
        scanned_offset = match.end()
        if is_literal and is_secret_value(name, match["value"]):
            yield match.span("value")


def _is_bare_literal(assignment: re.Match[str], match: re.Match[str], is_code: bool) -> bool:
    """False for an expression, also in a comment, and for prose such as "password: see below"."""
    value = match["value"]
    if re.match(_EXPRESSION, value) or value == assignment["name"]:
        return False
    if is_code:  # a variable's name does not alternate between digits and letters
        return value.isdigit() or len(re.findall(r"\d[A-Za-z]", value)) >= 3
    if assignment["equals"] or assignment["name"].startswith("--"):
        return True
    return resembles_credential(value) or match.string[match.end() : match.end() + 1] in "\r\n\"'"


def _find_last_groups(pattern: str, text: str) -> Iterator[Span]:
    for match in _compile_pattern(pattern).finditer(text):
        if match.lastindex and not is_placeholder(match[match.lastindex]):
            yield match.span(match.lastindex)
