"""The serving results as Markdown tables."""

from bench.row import OURS
from bench.serving import loads
from bench.tables import figure, print_table, ratio


def print_loads(results, rounds):
    print(f"Calls a second, median of {rounds} turns. The echo is a bare `grpc.aio` server.")
    _print_fastest(results)
    print("The same calls a second, for every set-up.")
    _print_sides(results, "calls_per_second")
    print("The server's CPU microseconds a call.")
    _print_sides(results, "cpu_microseconds")


def print_clients(results, rounds):
    print("`Client` with lodserve, and `tritonclient` with Triton, one call at a time: ", end="")
    print(f"calls a second, median of {rounds} turns.")
    _print_fastest([each | {"name": each["name"].partition(", ")[2]} for each in results])


def print_http(results, rounds):
    print(f"Calls a second over HTTP, median of {rounds} turns.")
    _print_sides(results, "calls_per_second", _keys(result["speedup"] for result in results))


def print_idle(records):
    print("With only `softmax` to serve, and all of a server's processes counted.")
    columns = {
        "resident MB": "{resident_megabytes:.0f}",
        "proportional MB": "{proportional_megabytes:.0f}",
        "CPU %": "{cpu_percent:.2f}",
        "seconds to ready": "{ready_seconds:.2f}",
    }
    _print_records({"server": "{name}"} | columns, records)


def print_pinning(records):
    print("`detect`, one call at a time, beside processes that each keep a core busy.")
    columns = {"median ms": "{p50_milliseconds:.2f}", "p99 ms": "{p99_milliseconds:.2f}"}
    labels = {"workers": "{name}", "busy processes": "{neighbours}", "calls": "{calls}"}
    _print_records(labels | columns, records)


def _print_fastest(results):
    rates = [loads.fastest(result) for result in results]
    peers = [peer for peer in loads.PEERS if any(peer in each for each in rates)]
    print_table(
        ["load", OURS, *peers, *(f"over {peer}" for peer in peers)],
        [
            [
                result["name"],
                *(figure(each.get(side)) for side in (OURS, *peers)),
                *(ratio(result["speedup"].get(peer)) for peer in peers),
            ]
            for result, each in zip(results, rates, strict=True)
        ],
    )


def _print_sides(results, key, ratios=()):
    sides = _keys(result[key] for result in results)
    print_table(
        ["load", *sides, *ratios],
        [
            [
                result["name"],
                *(figure(result[key].get(side)) for side in sides),
                *(ratio(result["speedup"].get(name)) for name in ratios),
            ]
            for result in results
        ],
    )


def _print_records(columns, records):
    print_table(columns, [[cell.format(**each) for cell in columns.values()] for each in records])


def _keys(dictionaries):
    return list(dict.fromkeys(key for each in dictionaries for key in each))
