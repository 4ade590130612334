"""Results as text, Markdown tables and plots."""

import math
from collections.abc import Iterable
from pathlib import Path

from bench.case import short_count
from bench.runner import Record
from gpuanom.evaluation.timing import describe

_UNITS = {"peak_host_bytes": "B", "rows_per_second": " rows/s"}


def _duration(seconds: float) -> str:
    size, unit = (1, "s") if seconds >= 1 else (1e-3, "ms") if seconds >= 1e-3 else (1e-6, "µs")
    return f"{float(f'{seconds / size:.3g}'):g} {unit}"


def _quantity(value: float, metric: str) -> str:
    return short_count(value) + _UNITS[metric] if metric in _UNITS else _duration(value)


def _spread(case: Record) -> str:
    if case["repeats"] == 1:
        return "one call"
    return f"{(case['slowest_seconds'] - case['fastest_seconds']) / case['seconds']:.0%} over {case['repeats']}"


def _missed(entry: Record) -> str:
    return " MISSED" if entry.get("margin", 1) < 1 else ""


def one_line(text: str, most: int = 200) -> str:
    return " ".join(text.split())[:most]


def _rival(rival: Record, case: Record) -> str:
    if "error" in rival:
        return f"{rival['name']}: {one_line(rival['error'])}"
    notes = [_quantity(rival[rival["metric"]], rival["metric"])]
    notes += [f"on {short_count(rival['rows'])} rows"] * (rival["rows"] != case["rows"])
    notes += [f"target {rival['target']:.3g}"] if rival["target"] else []
    return f"{rival['ratio']:.2f}x {rival['name']} ({', '.join(notes)}){_missed(rival)}"


def _limit(limit: Record) -> str:
    value, bound = (_quantity(limit[key], limit["metric"]) for key in ("value", "limit"))
    return f"{limit['metric']} {value} ({limit['kind']} {bound}){_missed(limit)}"


def verdicts(case: Record) -> list[str]:
    return [_rival(rival, case) for rival in case["rivals"]] + [_limit(limit) for limit in case["limits"]]


def _figures(case: Record) -> list[str]:
    memory = " / ".join(f"{case[key] / 1e6:,.0f}" for key in ("peak_host_bytes", "peak_device_bytes"))
    times = [_duration(case["seconds"]), _spread(case), _duration(case["cold_seconds"])]
    return [short_count(case["rows_per_second"]), *times, memory]


def progress(case: Record) -> str:
    if "error" in case:
        return f"{case['id']}  FAILED  {one_line(case['error'])}"
    head = "{}  {} rows/s, {} ({}), cold {}, {} MB".format(case["id"], *_figures(case))
    return "\n    ".join([f"{head} [{case['elapsed_seconds']:.0f} s]", *verdicts(case)])


def table(header: list[str], lines: Iterable[list[str]]) -> str:
    rows = (header, ["---"] * len(header), *lines)
    return "".join(f"| {' | '.join(cell.replace('|', '/') for cell in row)} |\n" for row in rows)


def _ranked(results: Record) -> list[Record]:
    """Worst first; cases without a target last."""
    timed = [case for case in results["cases"] if "error" not in case]
    return sorted(timed, key=lambda case: case["margin"] or math.inf)


def summary(results: Record) -> str:
    timed = _ranked(results)
    missed = sum((case["margin"] or 1) < 1 for case in timed)
    failed_rivals = sum("error" in rival for case in timed for rival in case["rivals"])
    return (
        f"{describe(results['hardware'])}. Cases timed: {len(timed)}, of which missed a target: {missed}. "
        f"Cases failed: {len(results['cases']) - len(timed)}. Comparisons not made: {failed_rivals}. "
        f"Peers not installed: {', '.join(results['missing_peers']) or 'none'}."
    )


def markdown(results: Record) -> str:
    header = ["case", "margin", "rows/s", "median", "spread", "cold", "host / device MB", "against"]
    lines = (
        [case["id"], f"{case['margin']:.2f}" if case["margin"] else "", *_figures(case), "; ".join(verdicts(case))]
        for case in _ranked(results)
    )
    failures = "".join(f"- {progress(case)}\n" for case in results["cases"] if "error" in case)
    return f"{summary(results)}\n\n{table(header, lines)}\n{failures}"


def comparison(before: Record, after: Record) -> str:
    """The cases that both runs timed, most slowed first. A change counts if the two ranges of times do not meet."""
    old, new = ({case["id"]: case for case in _ranked(results)} for results in (before, after))

    def speedup(name: str) -> float:
        return old[name]["seconds"] / new[name]["seconds"]

    def line(name: str) -> list[str]:
        a, b = old[name], new[name]
        is_slower, is_faster = b["fastest_seconds"] > a["slowest_seconds"], b["slowest_seconds"] < a["fastest_seconds"]
        change = "slower" if is_slower else "faster" if is_faster else "within the spread"
        change += " (one call)" * (min(a["repeats"], b["repeats"]) == 1)
        return [name, _duration(a["seconds"]), _duration(b["seconds"]), f"{speedup(name):.2f}x", change]

    text = f"Before: {describe(before['hardware'])}\nAfter: {describe(after['hardware'])}\n\n"
    shared = sorted(sorted(old.keys() & new.keys()), key=speedup)
    text += table(["case", "before", "after", "speed-up", "change"], map(line, shared))
    for title, names in (("before", old.keys() - new.keys()), ("after", new.keys() - old.keys())):
        text += f"\nTimed only {title}: {', '.join(sorted(names))}\n" if names else ""
    return text


def plot(results: Record, path: Path) -> None:
    """Each case's rate among its rivals', and its margin over its hardest target."""
    from matplotlib.figure import Figure

    cases = _ranked(results)
    figure = Figure((13, 1.5 + 0.25 * len(cases)), layout="constrained")
    rates, margins = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    points: dict[str, list[tuple[float, int]]] = {}
    for place, case in enumerate(cases):
        points.setdefault("gpuanom", []).append((case["rows_per_second"], place))
        for rival in case["rivals"]:
            if "ratio" in rival and rival["metric"] == "rows_per_second":
                label = rival["name"] if rival["is_peer"] else "a ceiling, or gpuanom used another way"
                points.setdefault(label, []).append((rival["rows_per_second"], place))
        if case["margin"]:
            margins.barh(place, case["margin"] - 1, left=1, color="tab:red" if case["margin"] < 1 else "tab:green")
    for index, (label, own) in enumerate(points.items()):
        style = {"marker": "xs^v+D"[index % 6], "s": 22} if index else {"color": "black", "zorder": 3}
        rates.scatter(*zip(*own, strict=True), label=label, **style)
    rates.set(xscale="log", xlabel="rows per second", ylim=(len(cases) - 0.5, -0.5))
    rates.set_yticks(range(len(cases)), [case["id"] for case in cases], fontsize=8)
    rates.grid(alpha=0.3)
    margins.axvline(1, color="black", linewidth=1)
    margins.set(xscale="log", xlabel="margin over the hardest target")
    margins.tick_params(which="minor", labelbottom=False)
    figure.legend(loc="outside lower center", ncols=5, fontsize=8)
    figure.suptitle(describe(results["hardware"]))
    figure.savefig(path, dpi=110)
