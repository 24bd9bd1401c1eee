"""Errors that the user can fix, and helpers for error messages."""

import difflib
import pickle
import traceback
from collections.abc import Iterable, Mapping


class UserError(Exception):
    """Bad input or settings. The message is one line that names the cause and the fix."""


class DamagedFileError(UserError):
    """A stored file is corrupt. The message names it."""


def picklable_error(error: Exception) -> Exception:
    """A copy that can be sent to another process, with the traceback as a note."""
    import cloudpickle  # late, for --help; pickle could not send a class that the user's script defines

    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # any class of exception may fail to pickle, in any way
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note("".join(traceback.format_exception(error)).rstrip())
    return copy


def one_line(error: Exception) -> str:
    """An error's type and first line, for a warning about a fallback."""
    line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {line}"


def shorten(cause: object) -> str:
    return " ".join(str(cause).split())[:200]


def unknown(kind: str, name: str, known: Iterable[str]) -> UserError:
    """The error for a misspelt name, which suggests the closest valid one."""
    known = list(known)
    nearest = _nearest(name.lower(), known)
    sections = dict.fromkeys(key.partition(".")[0] + ".*" * ("." in key) for key in known)
    hint = f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(sections)}"
    return UserError(f"unknown {kind} {name!r}; {hint}")


def _nearest(name: str, known: list[str]) -> list[str]:
    """The closest names, best first. Edit distance alone would map beam_size to batch_size, not beam."""
    misplaced = [key for key in known if "." in key and key.rpartition(".")[2] == name.rpartition(".")[2]]
    return (
        sorted(misplaced, key=lambda key: -difflib.SequenceMatcher(None, name, key).ratio())
        or difflib.get_close_matches(name, known, cutoff=0.8)
        or [key for key in known if key in name.split("_")]
        or difflib.get_close_matches(name, known, cutoff=0.5)
    )


def describe_changes(saved: Mapping[str, object], settings: Mapping[str, object]) -> str:
    """Describe each option whose value differs from the saved one. The result is empty if none does."""

    def show(value: object) -> str:
        return "unset" if value is None else str(value)

    changed = (key for key in saved if settings.get(key) != saved[key])
    return "; ".join(f"{key} was {show(saved[key])}, and is now {show(settings.get(key))}" for key in changed)
