"""Running jobs such as `translate_window` on the engine, with the results in input order.

The caller's thread tokenizes the next windows and detokenizes the previous ones while the engine's threads search.
"""

import gc
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from functools import partial
from typing import Any, Generic

from nmt.decode.engine.client import EngineClient, failed_future
from nmt.decode.processing.confidence import compose_rounds
from nmt.decode.processing.frontend import Frontend
from nmt.decode.processing.hypotheses import Hypothesis, NBestLists
from nmt.decode.processing.lines import translate_window
from nmt.decode.processing.pairs import PairScore, score_window
from nmt.decode.request import Job, Output, Results, Segment
from nmt.decode.windows import Row, Window
from nmt.errors import UserError

# Segments to keep queued, in pools. They refill the slots while the oldest window waits for its slowest sentence.
_MIN_POOLS_AHEAD, _POOLS_AHEAD, _MAX_SEGMENTS_AHEAD = 2, 8, 8192
_GC_THRESHOLD, _SWITCH_SECONDS = 50_000, 1e-4


def translate_stream(
    windows: Iterable[Window[tuple[str, ...]]], frontend: Frontend, engine: EngineClient
) -> Generator[NBestLists, None, None]:
    """Run `translate_window` on each window. `Translator.search` and `translate_file` both come here."""
    with closing(_run_pipelined(windows, partial(_first_round, frontend), engine)) as outputs:
        for nbest_lists, next_frontend in outputs:
            yield _run_extra_rounds(nbest_lists, next_frontend, engine)


def score_stream(
    windows: Iterable[Window[tuple[Any, ...]]], frontend: Frontend, engine: EngineClient
) -> Generator[list[PairScore], None, None]:
    return _run_pipelined(windows, partial(score_window, frontend), engine)


def submit_line(row: tuple[str, ...], frontend: Frontend, engine: EngineClient) -> Future[list[Hypothesis]]:
    job = translate_window(frontend, [row])

    def finish(results: Results) -> list[Hypothesis]:
        nbest_lists = run_job(job, lambda segments: engine.submit(segments).result(), results)
        return _run_extra_rounds(nbest_lists, frontend, engine)[0]

    return engine.then(engine.submit(next(job)), finish)


def run_job(job: Job[Output], search: Callable[[list[Segment]], Results], results: Any = None) -> Output:
    """Run a job to its end with a blocking `search`. To resume a job, pass the `results` of its last segments."""
    while True:
        try:
            segments = job.send(results)
        except StopIteration as stop:
            return stop.value
        results = search(segments)


def iterate_corrections(
    first: NBestLists, search: Callable[[list[str]], NBestLists], rounds: int, tag_of: Callable[[str], str]
) -> NBestLists:
    """Correct each output again until a round repeats an earlier text. The line keeps the round before that one."""
    latest = list(first)
    seen = {row: {best.source, best.text} for row, (best, *_) in enumerate(first) if best.text != best.source}
    for _ in range(rounds - 1):
        if not seen:
            break
        lines = [tag_of(first[row][0].source) + latest[row][0].text for row in seen]
        for row, hypotheses in zip(list(seen), search(lines), strict=True):
            if hypotheses[0].text in seen[row]:
                del seen[row]
            else:
                seen[row].add(hypotheses[0].text)
                latest[row] = [compose_rounds(latest[row][0], one) for one in hypotheses]
    return latest


def _first_round(frontend: Frontend, rows: list[tuple[str, ...]], first_line: int) -> Job[tuple[NBestLists, Frontend]]:
    """Also return the frontend for the extra rounds.

    A corrector's task remembers the style of the lines that it has seen. Those rounds get a copy, or else the output
    would depend on how far the input had been read ahead.
    """
    next_frontend = frontend
    if frontend.config.rounds > 1:
        frontend.task.observe(row[0] for row in rows)
        next_frontend = copy(frontend)
        next_frontend.task = copy(frontend.task)
    return (yield from translate_window(frontend, rows, first_line)), next_frontend


def _run_extra_rounds(first: NBestLists, frontend: Frontend, engine: EngineClient) -> NBestLists:
    def search(lines: list[str]) -> NBestLists:
        outputs = _run_pipelined([Window(zip(lines))], partial(translate_window, frontend), engine)
        return [hypotheses for output in outputs for hypotheses in output]

    rounds = frontend.config.rounds
    return iterate_corrections(first, search, rounds, frontend.leading_tag) if rounds > 1 else first


class _RunningJob(Generic[Output]):
    future: Future[Results] | None  # None once there is an `output`
    output: Output

    def __init__(self, job: Job[Output], lines: int) -> None:
        self._job, self.first_segments = job, next(job)
        self.size, self.is_in_first_pass = max(len(self.first_segments), lines), True

    def advance(self, engine: EngineClient) -> None:
        """Resume the job if its results are ready."""
        if self.future and self.future.done() and not self.future.exception():
            self.is_in_first_pass = False
            try:
                segments = self._job.send(self.future.result())
            except StopIteration as stop:
                self.future, self.output = None, stop.value
            except Exception as error:  # raised after the earlier windows' outputs
                self.future = failed_future(error)
            else:
                self.future = engine.submit(segments)


def _run_pipelined(
    windows: Iterable[Window[Row]], make_job: Callable[[list[Row], int], Job[Output]], engine: EngineClient
) -> Generator[Output, None, None]:
    """Read ahead to keep the engine busy, but drain it at an empty window, since the next read may block."""
    running: deque[_RunningJob[Output]] = deque()
    slots, is_long = 1, False
    with ExitStack() as stack:
        stack.callback(lambda: [job.future.cancel() for job in running if job.future])
        for new in _start_jobs(windows, make_job):
            engine.check()
            if new:
                slots = max([slots, *(engine.slots(segment.pool_key) for segment in new.first_segments[:1])])
                new.future = engine.submit(new.first_segments)
                running.append(new)
                if len(running) == 2 and not is_long:
                    is_long = True
                    stack.enter_context(_tune_interpreter())
            while running:
                for job in running:
                    job.advance(engine)
                if not (future := running[0].future):
                    yield running.popleft().output
                elif future.done():
                    future.result()  # raises if it failed; otherwise the next iteration advances it
                elif new and _may_read_ahead(running, slots):
                    break
                else:
                    futures = [job.future for job in running if job.future]
                    wait([one for one in futures if not (one.done() and one.exception())], return_when=FIRST_COMPLETED)


def _start_jobs(
    windows: Iterable[Window[Row]], make_job: Callable[[list[Row], int], Job[Output]]
) -> Iterator[_RunningJob[Output] | None]:
    """Pre-process each window. None stands for an empty window, and also comes last."""
    try:
        for rows in windows:
            try:
                job = _RunningJob(make_job(rows, rows.first_line), len(rows)) if rows else None
            except UserError:  # go line by line, up to the bad one
                for number, row in enumerate(rows, rows.first_line):
                    yield _RunningJob(make_job([row], number), 1)
            else:
                yield job
    except Exception:
        yield None  # so that the lines before a bad one are still translated
        raise
    yield None


def _may_read_ahead(running: Sequence[_RunningJob[Any]], slots: int) -> bool:
    """Retries queue behind the first passes of later windows, so they are counted separately."""
    limit = max(_MIN_POOLS_AHEAD * slots, min(_POOLS_AHEAD * slots, _MAX_SEGMENTS_AHEAD))
    first, later = ([job.size for job in running if job.is_in_first_pass is flag] for flag in (True, False))
    return sum(first[1:]) < limit and sum(later[1:]) < 2 * limit


@contextmanager
def _tune_interpreter() -> Iterator[None]:
    """Keep the caller's thread from stalling the engines' during a long input.

    By default, a full garbage collection scans all of torch's objects every few thousand lines. And an engine releases
    the GIL at every torch call, and would wait 5 ms to get it back.
    """
    with ExitStack() as restore:
        if 0 < (threshold := gc.get_threshold()[0]) < _GC_THRESHOLD:
            gc.set_threshold(_GC_THRESHOLD)
            restore.callback(gc.set_threshold, threshold)
        if (interval := sys.getswitchinterval()) > 2 * _SWITCH_SECONDS:  # Python stores it rounded
            sys.setswitchinterval(_SWITCH_SECONDS)
            restore.callback(sys.setswitchinterval, interval)
        yield
