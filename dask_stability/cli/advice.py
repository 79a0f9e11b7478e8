"""Messages in terms of the command that was typed: its options, and a command that would work."""

import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from dask_stability.errors import InputError

_PROGRAM = "dask-stability"
#: The running command's options, by the names of the library's arguments that they set.
OPTIONS: dict[str, str] = {}
#: What is the user's: quoted text, a model's parameters, a path, or an error of their own code,
#: which our advice may follow. Or else an argument, with any value or verb.
_ARGUMENT = re.compile(
    r"(?P<users>(?<![\w=])'[^']*'|\b[A-Z]\w*\(.*\)|\S*/\S*"
    r"|\w+(?:Error|Exception): .*?(?= Finished refits| To count such|$))"
    r"|(?<![\w.-])(?P<name>\w+)(?P<value>=(?:'[^']*'|[\w.]*\w)?)?"
    r"(?P<verb>(?: (?:must|may|has|holds|is|was|\(\w+\))|,) )?"
)
_BEFORE = "holds another run: ", "differs; "  # an argument that does not match a store's
#: Where the library uses a plain word as an argument, and what a command with that option says.
_PHRASES = {
    "test": {
        r"(?:the [Xy] of )?test\[(['\"])(.*?)\1\]": r"--test \2",
        r"the [Xy] of test\b": "--test",
        r"\(X_eval\)": "(the predictors)",
        r"\(y_eval\)": "(the target)",
        r"also in X\b": "also in the table",
    },
    "cv": {r"(?<=\d of )cv\b": "--cv", "leave cv and sites out": "leave --cv and --sites out"},
    "sites": {r"(?<=, and )sites(?= has )": "--sites"},
    "censorings": {
        r"^In y, the status": "The status",
        r"(?<=followed, )code them as \S+$": "name it with --censored.",
    },
    "groups": {r"(?<=Pass )groups\b": "--groups"},
}


def in_own_words(message: str) -> str:
    """Turn "pass on_error='skip'" into "pass --on-error skip"."""

    def respelled(found: re.Match[str]) -> str:
        name, value, verb = found["name"], found["value"] or "", found["verb"] or ""
        # A plain word, such as "horizon", is an argument only where it is used as one.
        is_subject = verb and (found.start() == 0 or message[: found.start()].endswith(_BEFORE))
        if name not in OPTIONS or not (value or "_" in name or is_subject):
            return found[0]
        option, value = OPTIONS[name], value[1:].strip("'")
        if value == "False":
            return option.replace("--", "--no-") + verb
        return (option if value in ("", "True") else f"{option} {value}") + verb

    for name in _PHRASES.keys() & OPTIONS.keys():
        for phrase, own in _PHRASES[name].items():
            message = re.sub(phrase, own, message)
    return _ARGUMENT.sub(respelled, message)


class Doubt(InputError):
    """One doubt. Keywords are the options that settle it; with none, only the user can."""

    def __init__(self, text: str, **remedy: str) -> None:
        super().__init__(text)
        self.remedy = remedy
        self.options = shlex.join(_options([self]))


class TableError(InputError):
    """Every doubt, a line each. Shown as it is, since reflowing would alter the command."""

    def __init__(self, doubts: Sequence[Doubt]) -> None:
        lines = [
            f"{doubt} Suggested: {doubt.options}" if doubt.remedy else str(doubt)
            for doubt in doubts
        ]
        if len(lines) > 1:
            lines = [f"{len(lines)} things are in doubt.", *(f"- {line}" for line in lines)]
        if all(doubt.remedy for doubt in doubts):
            lines += ["If you agree, run:", _command_with(_options(doubts))]
        elif any(doubt.remedy for doubt in doubts):
            lines += ["Settle what has no suggestion first, as it may be the cause of the rest."]
        super().__init__("\n".join(lines))


def _options(doubts: Sequence[Doubt]) -> list[str]:
    pairs = dict.fromkeys(pair for doubt in doubts for pair in doubt.remedy.items())
    return [word for name, value in pairs for word in (f"--{name.replace('_', '-')}", value)]


def _command_with(options: list[str]) -> str:
    """The command as it was typed, with more options, quoted for a POSIX shell."""
    program, *typed = sys.argv
    if Path(program).name != _PROGRAM or shutil.which(_PROGRAM) == program:
        program = _PROGRAM
    end = typed.index("--") if "--" in typed else len(typed)
    return shlex.join([program, *typed[:end], *options, *typed[end:]])
