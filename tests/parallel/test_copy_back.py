"""What a child changes in its copy of an object reaches the original. A round trip through pickle is the child here."""

import os
import pickle
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import cloudpickle
import numpy as np
import pytest
import torch

from nmt.parallel.copy_back import CopyBack


def call_a_copy(function):
    sent = CopyBack(function)
    copy = pickle.loads(cloudpickle.dumps(sent))
    copy.watch()
    copy.value()
    sent.apply(copy.changes())


@dataclass(slots=True)
class Slotted:
    count: int = 0
    seen: Counter = field(default_factory=Counter)


class Holder:
    def __init__(self, shared):
        self.shared, self.slotted, self.by_name = shared, Slotted(), defaultdict(list, a=[1])
        self.total, self.array, self.untouched = torch.zeros(()), np.zeros(2), torch.ones(2)

    def __call__(self):
        self.shared.append(self.slotted)
        self.slotted.count += 1
        self.slotted.seen.update("aab")
        self.by_name["a"].append(2)
        self.total += 2
        self.array[1] = 3
        self.new, self.lock, self.results = "new", threading.Lock(), [1, threading.Lock()]
        with Path(os.devnull).open("w") as self.file:
            pass


def test_objects_are_updated_in_place(caplog):
    holder = Holder(shared := ["old"])
    untouched, inner = holder.untouched, holder.by_name["a"]
    call_a_copy(holder)
    assert shared == ["old", Slotted(1, Counter(a=2, b=1))] and holder.shared is shared and shared[1] is holder.slotted
    assert (inner, holder.total.item(), holder.array.tolist(), holder.new) == ([1, 2], 2, [0, 3], "new")
    assert holder.untouched is untouched and not hasattr(holder, "lock")
    assert [message.split()[0] for message in caplog.messages] == ["results"]


def test_closures_and_a_scripts_globals_are_updated():
    script = {"__name__": "__main__", "os": os}
    exec("best, names = 0, []\ndef improve():\n    global best\n    best += 5\n    names.append(os.name)", script)
    count, improve = 0, script["improve"]

    def call():
        nonlocal count
        count += 1
        improve()

    call_a_copy(call)
    assert (count, script["best"], script["names"]) == (1, 5, [os.name])


def test_a_variable_that_the_copies_would_not_share_is_refused():
    count = 0

    def add():
        nonlocal count
        count += 1

    with pytest.raises(pickle.PicklingError, match="share the nonlocal count"):
        CopyBack([add, lambda: count])
