"""Compare LaTeX by meaning, in a process of its own.

SymPy can spend hours and all memory inside one integer operation, where no signal reaches it.
"""

import json
import re
import resource
import select
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache

SECONDS = 2
_LONGEST = 200
_MOST_BYTES = 2**31
# Towers, long exponents and factorials: not worth the wait.
_EXPLOSIVE = re.compile(r"\^\s*[{(][^})]*\^|\^\w+\^|\^\s*[{(]?\d{4}|\d{4}\s*!|![)}]*!")
_one_at_a_time = threading.Lock()


@lru_cache(maxsize=4096)
def latex_match(gold: str, prediction: str) -> bool | None:
    """None if it is too costly to decide."""
    if any(len(text) > _LONGEST or _EXPLOSIVE.search(text) for text in (gold, prediction)):
        return None
    with _one_at_a_time:
        if _worker().poll() is not None:
            _worker.cache_clear()
        worker = _worker()
        assert worker.stdin and worker.stdout
        print(json.dumps([gold, prediction]), file=worker.stdin, flush=True)
        is_ready = select.select([worker.stdout], [], [], SECONDS)[0]
        if is_ready and (reply := worker.stdout.readline()):
            return json.loads(reply)
        _worker.cache_clear()
        worker.kill()
        worker.communicate()
        return None


@cache
def _worker() -> "subprocess.Popen[str]":
    # In a session of its own, so that Ctrl-C does not reach it. It ends when its input does.
    worker = subprocess.Popen(
        [sys.executable, "-P", __file__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )
    if not (worker.stdout and worker.stdout.readline()):
        raise RuntimeError("math-verify did not start")
    return worker


def _leading_zeros(parsed: object) -> int:
    """How many zeros follow the point in the smallest number within a SymPy expression."""
    import sympy

    zeros = 0
    for part in sympy.preorder_traversal(parsed):
        if isinstance(part, sympy.MatrixBase):
            zeros = max([zeros, *map(_leading_zeros, part)])
        # SymPy raises errors of many kinds for what has no value.
        with suppress(Exception):
            if part.is_number and 0 < (size := abs(part.evalf())) < 1:
                zeros = max(zeros, int(-sympy.log(size, 10)))
    return zeros


def _serve() -> None:
    import logging
    from dataclasses import replace

    from math_verify import LatexExtractionConfig, parse, verify

    # Its list of units holds h, m and t, which it would drop from a formula's end.
    keeping_units = replace(LatexExtractionConfig().normalization_config, units=False)
    reading = [LatexExtractionConfig(normalization_config=keeping_units)]

    def match(*texts: str) -> bool:
        gold, prediction = (parse(f"${t}$", reading, parsing_timeout=None) for t in texts)
        # Its tolerances count decimal places, so that all small values would equal 0.
        zeros = max(map(_leading_zeros, gold + prediction), default=0)
        places = {"float_rounding": max(6, zeros + 5), "numeric_precision": max(15, zeros + 12)}
        return bool(verify(gold, prediction, timeout_seconds=None, **places))

    # A scheduler signals every process of a job, and the trainer still has a step to finish.
    for number in (signal.SIGHUP, signal.SIGTERM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)
    logging.disable()
    # The first call builds the parser, which must not count against an answer.
    print(match(r"\frac{1}{2}", r"2^{-1}"), flush=True)
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    for line in sys.stdin:
        # Ends this process even if the one that waits for it was killed.
        signal.alarm(2 * SECONDS)
        print(json.dumps(match(*json.loads(line))), flush=True)
        signal.alarm(0)


if __name__ == "__main__":
    _serve()
