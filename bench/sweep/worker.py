"""Runs the trials in another process, so that a crash costs only one contender on one call."""

import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from .calls import Call
from .trial import ALL, Outcome, trials

_MOST_CRASHES = 8  # each costs a new process, and so many have a common cause
_TURN_SECONDS = 60


def outcomes(calls: Sequence[Call], device: str) -> Iterator[Outcome]:
    """Yield each call's outcome, or fewer after too many crashes."""
    done, crashed = 0, dict[str, str]()
    for _ in range(_MOST_CRASHES):
        turn = ALL
        try:
            for event in in_new_process(partial(trials, calls[done:], crashed, device)):
                if isinstance(event, str):
                    turn = event
                else:
                    yield event
                    done, crashed, turn = done + 1, {}, ALL
            return
        except ChildProcessError as error:
            crashed[turn] = str(error)


def in_new_process(generate: Callable[[], Iterable[Any]]) -> Iterator[Any]:
    """Yield what `generate()` yields. Raise ChildProcessError if it dies or hangs."""
    context = multiprocessing.get_context("spawn")  # a fork would break CUDA
    pipe, other_end = context.Pipe(duplex=False)
    process = context.Process(target=_send_all, args=(generate, other_end), daemon=True)
    process.start()
    other_end.close()
    try:
        while pipe.poll(_TURN_SECONDS):
            if (event := pipe.recv()) is None:
                return
            yield event
        raise ChildProcessError(f"no result came in {_TURN_SECONDS} s")
    except EOFError:
        process.join(5)
        raise ChildProcessError(f"the process ended with status {process.exitcode}") from None
    finally:
        process.kill()
        process.join()
        pipe.close()


def _send_all(generate: Callable[[], Iterable[Any]], pipe: Any) -> None:
    for event in generate():
        pipe.send(event)
    pipe.send(None)
