"""Takes secrets out of the user's text, because people share records, logs and reports.

A secret gives itself away in one of three ways: by its format, by the name that stands before it, or by
looking random. The text can be of any length, so each pattern takes linear time.
"""

import math
import re
from functools import lru_cache

MASK = "***"
LONGEST_LINE = 200

_TOKEN = re.compile(
    r"""(?<![A-Za-z0-9])(?:
        (?:hf|api_org|gh[pousr]|[sr]k_live|[sr]k_test)_[A-Za-z0-9]{16}   # Hugging Face, GitHub, Stripe
      | sk-(?:proj-|ant-|svcacct-|admin-|or-v1-|[A-Za-z0-9]{16})         # OpenAI, Anthropic, OpenRouter
      | (?:github_pat_|glpat-|wandb_v1_|xox[a-z]-|xapp-)[\w-]{8}         # GitHub, GitLab, W&B, Slack
      | (?:AKIA|ASIA)[A-Z0-9]{12} | (?:AIza|ya29\.|GOCSPX-)[\w-]{16}     # AWS, Google
      | (?<=[Bb]earer\ )[\w.~+/=-]+                                      # an Authorization header
      | eyJ[\w-]{12}                                                     # a JSON Web Token
      | (?<=hooks\.slack\.com/)[\w/]+ | (?<=/api/webhooks/)[\w/]+        # Slack's and Discord's webhooks
    )[\w-]*(?:\.[\w-]{6,})*""",
    re.VERBOSE,
)
_URL = re.compile(r"""(?<=://)[^\s"`]+""")
_HOST_AND_PORT = re.compile(r"(?:\[[^\]]*\]|[^:]*)(?::\d*)?(?:/|::|$)")
_QUERY = re.compile(r"\?[\w.%-]+=[^')]*")

_PASSWORD = r"pass(?:word|wd|phrase)|pwd|secret|credentials?|(?:api|access|private|account)[ _-]?key"
# A tokenizer's special tokens, and the tokens of a text.
_OF_A_TEXT = ("pad", "eos", "bos", "unk", "sep", "cls", "mask", "special", "image", "start", "end", "next")
_ACCESS_TOKEN = "".join(f"(?<!{word}[ _])" for word in _OF_A_TEXT) + "token"
_IS = r"""[\\"'\]]{0,3}\ ?[=:]=?\ ?"""
_AN_ID = r"(?=\S{8})\S{0,30}\d"
# In prose, a URL or a command line: the name, and then its value.
_NAMED_VALUE = re.compile(
    rf"""( (?:{_PASSWORD}|secret[_-]key|authorization|cookie) {_IS} (?:(?:basic|bearer|token)\ )?
         | {_ACCESS_TOKEN} (?!=\d{{1,6}}(?![\w-]))   # not a count, as in max_token=512
           (?: {_IS} (?=[\\"']|{_AN_ID}) | \ is\ (?={_AN_ID}) | = )
         | key {_IS} (?={_AN_ID})
         | sshpass\ -p\ ? | (?:\ -u|--user)\ [\w.@-]{{1,60}}:
         | --[\w-]{{0,20}} (?:{_PASSWORD}|{_ACCESS_TOKEN}) \ (?!-) )
        (?: \\?"[^"\n]+"? | \\?'[^'\n]+'? | [^\s"'<{{)][^\s"')]* )""",
    re.VERBOSE | re.IGNORECASE,
)
# In code, on a name in snake case.
_SECRET_NAME = re.compile(
    rf"{_PASSWORD}|authoriz|authentic|webhook|{_ACCESS_TOKEN}$|(?:wandb|openai|license|signing)_key$"
    r"|(?<![a-z])(?:o?auth|log_?in|creds|cookies?|pw)(?![a-z])"
    r"|(?<!ward)(?<!first)(?<!second)_pass$"
)
_SECRET_IN_COMMENT = re.compile(rf"(?:{_PASSWORD}|log-?in|\bpw\b|\bauth\b)\w*", re.IGNORECASE)
_NEW_WORD = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|-")

_PIECES = re.compile(
    r"""(?P<comment>\#.*)
      | (?P<opening>[rRbBfFuU]{0,2}(?P<quote>\"\"\"|'''|"|'))
        (?P<text>(?:\\[\s\S]|(?!(?P=quote))[\s\S])*)(?P<closing>(?P=quote)?)
      | (?P<name>\w+) | \S""",
    re.VERBOSE,
)
_NAME = re.compile(r"[\w-]{1,60}")
_TAKES_A_VALUE = re.compile(r"[ \])]{0,3}(?:!=|[=:(])")
_LOOK_UP = re.compile(r"(?:[\w\])]\[|(?:get|getenv|pop)\()$")
_PLAIN_VALUE = re.compile(r"\W*|\\[nt]|<[|/]?\w+\|?>|\[[A-Z]+\]|(?:Bearer |Basic )?(?:\{[\w.]*\})?")
# Most keys are a dict's or a sort's, so the name `key` is not enough.
_AFTER_KEY = re.compile(r"""key["'\]]{0,2} ?[=:] ?$""", re.IGNORECASE)
_KEY_LIKE = re.compile(r"(?=.*\d)[\w-]{8,}")
_PASSWORD_LIKE = re.compile(r"(?=.*[a-z])(?=.*[A-Z])(?=.*\d)(?=.*[!@#$&^])[\w!@#$&^%*?+-]{8,}")

_LONG_WORD = re.compile(r"[\w+/-]{16,}", re.ASCII)
_RUN = re.compile(r"[A-Za-z0-9]{6,}")
_RUN_PARTS = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+")
_TWO_FOR_TO = re.compile(r"(?<=[a-z]{2})2(?=[A-Z][a-z])")  # as in Seq2Seq
_UNPRONOUNCEABLE = re.compile(r"[^aeiouy\d]{6}|^[^aeiouy\d]{3,}$|[a-z]{28}", re.IGNORECASE)
_HEX_KEY = re.compile(r"[0-9a-f]{24}|[0-9a-f]{8}(?:-[0-9a-f]{4}){3}", re.IGNORECASE)
_PLAIN_FOLDER = re.compile(r"(?:[a-z]{1,15}[_-]){0,4}[a-z]{0,15}\d{0,4}")


@lru_cache(4096)
def masked_name(name: str) -> str:
    """Masks credentials in a name, a path or a URL. What only looks random stays, as ids tell names apart."""
    name = _URL.sub(_masked_url, _TOKEN.sub(MASK, name))
    return _NAMED_VALUE.sub(rf"\1{MASK}", name)


def masked_text(text: str) -> str:
    """Masks credentials, and whatever looks random, in a text such as an exception's message."""
    return _LONG_WORD.sub(_masked_word, masked_name.__wrapped__(text))


@lru_cache(4096)
def masked_line(code: str) -> str:
    """Gives the last line of some Python, masked, stripped and cut to LONGEST_LINE.

    The lines before it tell whether it lies inside a string, or in a call that takes a password.
    """
    before, newline, line = code.rpartition("\n")
    line = line.strip()
    if len(line) >= LONGEST_LINE:  # half a token is not recognized, so the word at the cut goes too
        line = line[: LONGEST_LINE - 4]
        line = line[: max(map(line.rfind, " \"'")) + 1] + "..."
    line = _masked_literals(before + newline + line).rpartition("\n")[2]
    # Once more for the code itself: an older record's line may be the inside of a string.
    line = _LONG_WORD.sub(_masked_word, _URL.sub(_masked_url, _TOKEN.sub(MASK, line)))
    return line[: LONGEST_LINE - 1]


def _masked_url(match: re.Match[str]) -> str:
    """Masks the password and the query in what follows `://`. A password may hold `/` and `@`."""
    rest = match[0]
    login, _, place = rest.rpartition("@")
    if ":" in login and not _HOST_AND_PORT.match(rest):
        rest = f"{login.partition(':')[0]}:{MASK}@{place}"
    elif login and "/" not in login and match.string.endswith(("http://", "https://"), 0, match.start()):
        rest = f"{MASK}@{place}"  # Git takes a token in the user's place
    elif "://" in login:  # a chain, such as `zip://data::ftp://user:password@host`
        outer, _, inner = login.rpartition("://")
        rest = f"{outer}://{inner.partition(':')[0]}:{MASK}@{place}" if ":" in inner else rest
    return _QUERY.sub(f"?{MASK}", rest)


def _masked_literals(code: str) -> str:
    """Masks strings and comments. After a name such as `password`, all strings of its value go."""
    depth = 0
    secret_depth: int | None = None  # of the brackets that hold the value
    deepest = math.inf  # of the strings that count as a part of it
    ends_at_comma = has_masked = False

    def note_secret(match: re.Match[str], is_string: bool) -> None:
        nonlocal secret_depth, deepest, ends_at_comma
        if secret_depth is not None and depth <= deepest:
            return
        # Most variables called `token` hold a tensor, as in `token = sample(logits).to("cuda")`.
        is_ambiguous = match[0] == "token" and not code.startswith("(", match.end())
        deepest = depth if is_ambiguous else math.inf
        if follows := _TAKES_A_VALUE.match(code, match.end()):
            secret_depth = depth - follows[0].count("]") - follows[0].count(")")
            ends_at_comma = secret_depth > 0
        elif code.startswith(",", match.end()) and (is_string or not depth):  # getenv("TOKEN", "default")
            secret_depth, ends_at_comma = depth, False

    def masked_piece(match: re.Match[str]) -> str:
        nonlocal depth, secret_depth, has_masked
        piece, text = match[0], match["text"]
        if match["comment"]:
            return f"# {MASK}" if has_masked else _masked_comment(piece)
        if text is not None:
            before = code[max(0, match.start() - 8) : match.start()]
            is_looked_up = _LOOK_UP.search(before)
            is_in_value = secret_depth is not None and depth <= deepest
            is_value = is_in_value and not is_looked_up and not _PLAIN_VALUE.fullmatch(text)
            is_api_key = _AFTER_KEY.search(before) and _KEY_LIKE.fullmatch(text)
            if is_value or is_api_key or (_PASSWORD_LIKE.fullmatch(text) and not is_looked_up):
                has_masked, text = True, "\n" * text.count("\n") + MASK
            elif _NAME.fullmatch(text) and _is_secret_name(text):
                note_secret(match, is_string=True)
            return match["opening"] + "\n".join(map(masked_text, text.split("\n"))) + match["closing"]
        if match["name"] and _is_secret_name(piece):
            note_secret(match, is_string=False)
        depth += (piece in "([{") - (piece in ")]}")
        ends_value = piece == ";" or (piece == "," and ends_at_comma)
        if secret_depth is not None and (depth < secret_depth or (depth == secret_depth and ends_value)):
            secret_depth = None
        return piece

    return _PIECES.sub(masked_piece, code)


def _is_secret_name(name: str) -> bool:
    return bool(_SECRET_NAME.search(_NEW_WORD.sub("_", name).lower()))


def _masked_comment(comment: str) -> str:
    """Masks all that follows a word such as `password`, since prose does not say where a value ends."""
    if (word := _SECRET_IN_COMMENT.search(comment)) and word.end() < len(comment):
        comment = f"{comment[: word.end()]} {MASK}"
    return masked_text(comment)


def _masked_word(match: re.Match[str]) -> str:
    """Masks a long word if enough of it is random. The plain folders of a path stay."""
    word = match[0]
    if not _HEX_KEY.search(word) and sum(len(run) for run in _RUN.findall(word) if _is_random(run)) < 16:
        return word
    parts = [part if _PLAIN_FOLDER.fullmatch(part) else MASK for part in word.split("/")]
    return re.sub(r"\*{3}(?:/\*{3})+", MASK, "/".join(parts))


def _is_random(run: str) -> bool:
    """Tells whether letters and digits fail to read as words and numbers, as `Qwen2ForCausalLM` does."""
    run = _TWO_FOR_TO.sub("", run)
    parts = _RUN_PARTS.findall(run)
    if len(run) >= 16 and len(parts) > 3 and (run.islower() or run.isupper()):
        return True
    readable = sum(len(part) for part in parts if len(part) > 2 and not _UNPRONOUNCEABLE.search(part))
    return len(run) < (2.8 if len(run) < 30 else 3.4) * len(parts) or readable < 0.6 * len(run)
