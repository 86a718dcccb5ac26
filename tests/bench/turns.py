"""Whole calls, timed in alternating turns. A side makes a number of calls and gives the seconds."""

import random
import statistics
import time

TURN_SECONDS = 0.08


def timed(call):
    """The side that repeats `call`."""

    def side(calls):
        start = time.perf_counter()
        for _ in range(calls):
            call()
        return time.perf_counter() - start

    return side


def median_seconds(sides, rounds):
    """Each side's time for a call, in its median turn."""
    calls = {name: warm_up(side, 1, TURN_SECONDS) for name, side in sides.items()}
    seconds = {name: [] for name in sides}
    for name in turns(sides, rounds):
        seconds[name].append(sides[name](calls[name]) / calls[name])
    return medians(seconds)


def warm_up(side, in_flight, seconds):
    """Gives the number of calls that take about `seconds`."""
    side(in_flight)
    calls = 2 * in_flight
    while (taken := side(calls)) < seconds / 5:
        calls *= 3
    return max(round(calls * seconds / taken), 3 * in_flight)


def turns(sides, rounds):
    shuffled = random.Random(0).sample
    return [side for _ in range(rounds) for side in shuffled(list(sides), len(sides))]


def medians(figures):
    return {key: statistics.median(values) for key, values in figures.items()}
