"""Interleaved timing: every contender runs in every round, so drift hits all alike."""

import os
import time
import timeit

ROUNDS = int(os.environ.get("SAPWOOD_BENCH_ROUNDS", "15"))  # The tests need only one.
SLOW_ROUNDS = min(ROUNDS, 5)  # This is for work that takes seconds.
ROUND_SECONDS = 0.02


def best_times(calls, rounds=ROUNDS):
    """The best microseconds per call of each named function."""
    counts = {}
    for name, call in calls.items():
        call()  # compiles
        call()
        counts[name] = max(1, int(ROUND_SECONDS / (timeit.timeit(call, number=3) / 3)))
    best = dict.fromkeys(calls, float("inf"))
    for _ in range(rounds):
        for name, call in calls.items():
            best[name] = min(best[name], timeit.timeit(call, number=counts[name]) / counts[name])
    return {name: seconds * 1e6 for name, seconds in best.items()}


def seconds(call):
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
