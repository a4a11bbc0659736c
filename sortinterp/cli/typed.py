"""Sequences, lists and seeds as people type them. What could mean two things is refused, never guessed."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

from sortinterp import checks
from sortinterp.models.configs import ATTENTION_DIRS
from sortinterp.tasks.moves import NAMED_MOVES
from sortinterp.tasks.swap import SHAPING

LISTS = "Spaces or commas separate values; a comma that could be read two ways (1,500 or 0,5) is refused."

_STEPS = ("steps", "snapshots")
_SIZES = ("length", "d_model", "d_head", "n_layers", "n_heads")
_WRAPPED = re.compile(r"(?:(?:np\.|torch\.)?(?:array|tensor))?[\[({]\s*(.*?)\s*[\])}]|[\"'](.*)[\"']", re.DOTALL)
_THOUSANDS = re.compile(r"[1-9]\d{0,2}([, ])\d{3}(\1\d{3})*")
_SPACED_THOUSANDS = re.compile(r"(?<=\d)[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{THIN SPACE}](?=\d{3}\b)")
_NUMERIC_WORD = re.compile(r"[\[(]?(?:\.?\d[\d_.]*(?:e[+-]?\d+)?[kmb]?|[,;-])+[\])]?", re.IGNORECASE)
_RANGE = re.compile(r"(\d+)(?:-|\.\.)(\d+)")
_WORDS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False, "none": None}
_CHOICES: dict[str, Collection[str]] = {"--moves": NAMED_MOVES, "--reward": SHAPING}
_CHOICES |= {"--normalization-type": ("none", "ln"), "--attention-dir": ATTENTION_DIRS}
_OWN_MOVES = re.compile(r"\[\s*\[[-\d\s,]*\](?:\s*,\s*\[[-\d\s,]*\])*\s*\]")
_FLAGS = {"--anneal-lr": "anneal_lr", "--shared-critic": "shared_critic"}  # CleanRL's users give a flag a value
_CHOICES |= dict.fromkeys(_FLAGS, _WORDS)
_DASHES = str.maketrans({"\N{MINUS SIGN}": "-", "\N{EN DASH}": "-", "\N{ZERO WIDTH NO-BREAK SPACE}": None})


def with_lists_joined(arguments: Sequence[str]) -> list[str]:
    """The arguments, with `--d-model 2 4 8` as one value, `--d_model` as `--d-model`, and a flag's value kept."""
    if not arguments or arguments[0] not in ("train", "sweep"):
        return list(arguments)
    joined: list[str] = []
    in_list, option = False, ""
    for word in arguments:
        numeric = bool(_NUMERIC_WORD.fullmatch(word)) and not word.startswith("-")
        is_choice = word.lower().strip("[],") in _CHOICES.get(option, ()) and joined[-1] != option
        if (in_list and numeric) or is_choice:
            joined[-1] += f" {word}"
            continue
        name, equals, value = word.partition("=")
        option = name if word.startswith("--") else option if joined[-1:] == [option] else ""
        in_list = (numeric and joined[-1].startswith("--")) or bool(_NUMERIC_WORD.fullmatch(value))
        joined.append(name.replace("_", "-") + equals + value if word.startswith("--") else word)
        follows_flag = len(joined) > 1 and joined[-2] in _FLAGS
        if follows_flag and set(re.findall(r"[^\s,\[\]]+", word.lower())) <= {*_WORDS, "0", "1"}:
            joined[-2:] = [f"{joined[-2]}={word}"]
    for flag, setting in _FLAGS.items():
        joined = [word.replace(f"{flag}=", f"--set={setting}=") for word in joined]
    return joined


def _bare(text: str) -> str:
    """Without brackets or quotes around it, and with plain spaces, digits and minus signs."""
    text = " ".join(unicodedata.normalize("NFKC", text).translate(_DASHES).split())
    while match := _WRAPPED.fullmatch(text):
        text = (match[1] or match[2] or "").strip()
    return text


def sequence(text: str) -> list[Any]:
    """The items of `3,1,2`, `3 1 2` or `[3, 1, 2]`: numbers where they are numbers."""
    bare = _bare(text)
    if re.search(r"\d,\d", bare) and re.search(r"\d( |; ?)[-+]?\d", bare):
        raise ValueError(
            f"in {text!r}, a comma may be part of a number. Write 1.5 and 1000, with one kind of separator."
        )
    if re.search(r"[,;] ?[,;]|^[,;]", bare) or not bare:
        raise ValueError(f"an item is missing in {text!r}. Write a sequence as 3,1,2 or '3 1 2'.")
    return [_number(word.strip("'\"")) for word in re.split(r"[,; ]+", bare) if word]


def _number(word: str) -> Any:
    for read in (int, float):
        try:
            return read(word)
        except ValueError:
            continue
    return word


def values(name: str, text: str) -> list[Any]:
    """The values of a setting, from `32`, `2,4,8`, `2 4 8`, `[2, 4, 8]`, `1M,2M` or the inclusive range `0-9`."""
    if name == "moves":
        return _move_sets(text)
    if name == "values":  # a sorter's vocabulary, which is one list
        return [sequence(text)]
    text = _SPACED_THOUSANDS.sub(",", text)
    bare = re.sub(r"(?<=\d) ?(-|\.\.) ?(?=\d)", r"\1", re.sub(r"(?i)(?<=\d) (?=[kmb]\b)", "", _bare(text)))
    pieces = [bare] if _THOUSANDS.fullmatch(bare) and " 0" in bare else re.split(r",? ", bare.replace(";", " "))
    found = [value for piece in pieces for word in _split_commas(name, piece) for value in _expanded(name, word)]
    if not found:
        raise ValueError(f"{name} needs a value, but got {text!r}.")
    return found


def _move_sets(text: str) -> list[Any]:
    """Names of sets of moves, and lists of permutations in JSON."""
    rest = re.findall(r"[^\s,;\[\]'\"]+", _OWN_MOVES.sub(" ", text))
    try:
        found = [*rest, *map(json.loads, _OWN_MOVES.findall(text))]
    except ValueError:
        found = []
    if not found or not all(word.isalpha() for word in rest):
        raise ValueError(
            f"moves must be {', '.join(NAMED_MOVES)}, or permutations in quotes such as '[[1,0,2],[1,2,0]]', "
            f"but got {text!r}."
        )
    return found


def _split_commas(name: str, word: str) -> list[str]:
    """The rule of `LISTS`: commas separate values, unless they can only mark thousands, or could mean either."""
    is_thousands = _THOUSANDS.fullmatch(word)
    if is_thousands and re.search(r"[, ]0", word) and len(word) <= len("999,999,999"):  # no value starts with 0
        return [re.sub("[, ]", "", word)]
    if _may_be_thousands(name, word) if is_thousands else _may_hold_a_decimal_comma(name, word):
        raise ValueError(
            f"{name} {word!r} may be one number or several. Write one as 0.5, 1500 or 1.5M, "
            "and several with spaces between them."
        )
    return [part for part in word.split(",") if part]


def _may_be_thousands(name: str, word: str) -> bool:
    """Steps always may. A size never is so large. Otherwise `64,128` is a list, and the leap of `1,500` is in doubt."""
    first, second, *_ = map(int, re.split("[, ]", word))
    return name in _STEPS or bool(re.search(",0", word)) or (name not in _SIZES and second > 16 * first)


def _may_hold_a_decimal_comma(name: str, word: str) -> bool:
    """As in `1,25k`, `0,5` or `2,5e-4`. Seeds are whole, and snapshots often start at 0."""
    if name == "seed":
        return False
    first = "[1-9]" if name == "snapshots" else r"\d"
    number = rf"{first}(\d?,\d+|\d*,\d)[kmb]" if name in _STEPS else r"0,\d+|[1-9],\d+(e-\d+|[kmb])"
    pattern = rf"(.*,)?({number})(,.*)?" if name == "steps" else rf"({number})(,({number}))*"
    return bool(re.search(r",0\d", word) or re.fullmatch(pattern, word, re.IGNORECASE))


def _expanded(name: str, word: str) -> Sequence[Any]:
    if match := _RANGE.fullmatch(word):
        first, last = int(match[1]), int(match[2])
        if not 0 <= last - first < 100_000:
            raise ValueError(f"{name} {word!r} must run upwards, over at most 100,000 values.")
        return range(first, last + 1)
    if re.fullmatch(r"[1-9]\d{0,2}\.\d{3}|0\d\d", word) and name in _STEPS:
        raise ValueError(f"{word!r} in {name} may be a group of thousands. Write them as 250k or 250_000.")
    if re.fullmatch(r"[1-9]\d{0,2}\.000", word):  # left as text, which the check of a whole number refuses
        return [word]
    return [_WORDS.get(word.lower(), _number(word.strip("'\"")))]


def one_value(name: str, text: str) -> Any:
    """A setting of a single run."""
    if _THOUSANDS.fullmatch(bare := _bare(text)) and name == "steps":
        return bare
    found = values(name, text)
    if len(found) > 1:
        raise ValueError(f"train takes one {name}, but got {text!r}. For several, use sortinterp sweep.")
    return found[0]


def seeds(texts: Sequence[str]) -> Sequence[Any]:
    """`--seeds`, once or repeated: a lone number counts seeds from 0, and anything else lists them."""
    lists = [values("seed", text) for text in texts]
    counts = [
        len(found) == 1 and not re.search(r"[\[({]|[,;]\W*$", text) and not _RANGE.search(_bare(text))
        for text, found in zip(texts, lists, strict=True)
    ]
    if not any(counts):
        return [seed for found in lists for seed in found]
    if len(lists) > 1:
        raise ValueError("--seeds N counts seeds from 0, and cannot be given twice. To name single seeds, use --seed.")
    if lists[0][0] == 0:
        raise ValueError("--seeds 0 asks for no seeds. For seed 0 alone, write --seed 0.")
    return range(checks.whole("--seeds", lists[0][0], 1))


def json_safe(value: Any) -> Any:
    """None in place of NaN, which JSON lacks."""
    return None if isinstance(value, float) and not math.isfinite(value) else value
