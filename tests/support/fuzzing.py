"""Seeded mutations of a valid file, and the check that a reader answers each with a result or a UserError.

NMT_FUZZ_SCALE=100 runs a hundred times the cases. The first ones stay the same.
"""

import json
import os
import random
import re
import signal
from collections import Counter
from contextlib import contextmanager

from nmt.errors import UserError

_SCALE = float(os.environ.get("NMT_FUZZ_SCALE", 1))
_SECONDS = 20  # far above what any case needs, so that a busy machine does not fail
_ODD_NUMBERS = ["0", "-1", "1", "2", "3", "0.5", "-0.0", "1e-320", "1e38", "1e400", "NaN", "Infinity", "-Infinity"]
_ODD_NUMBERS += [str(number) for number in (10**5, 10**6, 10**9 - 1, 2**31, 10**15 - 1, 2**63, -(2**63), 10**400)]
_ODD_NUMBERS += ["9" * 5000]  # more digits than int() takes
_ODD_WORDS = ["", " ", "\t", "\r", "\n", "\0", "\x1c", "\x85", "\xa0", "\u2028", "\ufeff", '"', ",", ";", "|||", "#"]
_ODD_WORDS += [":", ".", "..", "/", "٣", "²", "１２", "1_0", "1,5", "0x10", "李", "a" * 200_000]
_ODD_JSON = ["null", "true", "false", "[]", "{}", "[1]", "[[]]", "[null]", '["a"]', '{"a": 1}', '"7"', '"\\ud800"']
_ODD_JSON += [*_ODD_NUMBERS, *map(json.dumps, _ODD_WORDS)]
_ODD_JSON += [f"{'[' * depth}{']' * depth}" for depth in (900, 100_000)]
_PLACE = "the place of an odd value"


def mutants(valid, count, *mutations):
    """Each has one to three mutations: those given, or else any that suit text."""
    for case in range(round(count * _SCALE)):
        rng, content = random.Random(valid[:1000] + b"%d" % case), valid
        for _ in range(rng.choice((1, 1, 2, 3))):
            content = rng.choice(mutations or (spoil_bytes, swap_field))(content, rng)
        yield content


def spoil_bytes(content, rng):
    """A flipped bit, a cut, or a span that is dropped, repeated or overwritten."""
    start = rng.randint(0, len(content))
    end = start + rng.choice((1, 2, 8, 60))
    before, span, after = content[:start], content[start:end], content[end:]
    flipped = bytes(byte ^ 1 << rng.randrange(8) for byte in span[:1]) + span[1:]
    others = (flipped, b"", span * rng.choice((2, 3, 300)), rng.randbytes(len(span)), b"\xff" * len(span))
    return rng.choice([before, *(before + other + after for other in others)])


def swap_field(content, rng):
    """A word or a number gives way to an odd one."""
    start, end = rng.choice([field.span() for field in re.finditer(rb"[-+.\w\x80-\xff]+", content)] or [(0, 0)])
    return content[:start] + rng.choice(rng.choice((_ODD_NUMBERS, _ODD_WORDS))).encode() + content[end:]


def swap_json_value(content, rng):
    """A value at any depth goes, or gives way to an odd one."""
    try:
        places = list(_places(whole := [json.loads(content)]))
    except (ValueError, RecursionError):  # an earlier mutation left no JSON
        return content
    holder, key = rng.choice(places)
    if holder is not whole and rng.random() < 0.1:
        del holder[key]
    else:
        holder[key] = _PLACE
    return json.dumps(whole[0]).replace(json.dumps(_PLACE), rng.choice(_ODD_JSON)).encode()


def _places(holder, depth=5):
    """Of a long list or table, only the first few, or they would get all the mutations."""
    keys = list(holder) if isinstance(holder, dict) else range(len(holder)) if isinstance(holder, list) else []
    for key in keys[:4] if len(keys) > 60 else keys:
        yield holder, key
        if depth:
            yield from _places(holder[key], depth - 1)


class _TooSlow(BaseException):
    """Not an Exception, which a reader could turn into a UserError."""


@contextmanager
def _time_limit(seconds):
    def give_up(*_):
        raise _TooSlow

    earlier = signal.signal(signal.SIGALRM, give_up)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    except _TooSlow as error:
        raise AssertionError(f"no answer within {seconds} s") from error
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, earlier)


def outcome(use, seconds=_SECONDS):
    """What `use()` ends in: "result", or "rejection" for a UserError of one line. Anything else fails."""
    try:
        with _time_limit(seconds):
            use()
    except UserError as error:
        assert len(str(error).splitlines()) == 1, f"the message is not one line: {str(error)[:300]!r}"
        return "rejection"
    return "result"


def fuzz(path, use, count, *mutations):
    """Calls `use()` with each mutant in the place of the valid file at `path`. One that fails is left there."""
    valid, outcomes = path.read_bytes(), Counter()
    use()
    for case, content in enumerate(mutants(valid, count, *mutations)):
        path.write_bytes(content)
        try:
            outcomes[outcome(use)] += 1
        except Exception as error:
            error.add_note(f"Mutant {case} is in {path}.")
            raise
    path.write_bytes(valid)
    print(f"{path.name}: {dict(outcomes)}")
    assert outcomes["rejection"], f"no mutant was rejected, so {path} may not be read at all"
