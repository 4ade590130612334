"""The picture of an evaluation."""

import io
import os

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from gpuanom.errors import InputError
from gpuanom.evaluation.metrics import CURVE_RECALLS
from gpuanom.evaluation.trials import Trial

_FORMATS = ".png", ".svg", ".pdf"


def picture_format(path: str | os.PathLike[str]) -> str:
    if (suffix := os.path.splitext(path)[1].lower()) not in _FORMATS:
        raise InputError(f"The plot's name, {path}, must end in one of {', '.join(_FORMATS)}.")
    return suffix[1:]


def draw(trials: list[Trial], chance: float, recall: float, kind: str) -> bytes:
    """Three panels: the figures against a sweep's values, or else two bar charts and the precision-recall curves.

    `chance` is the share of anomalies, which is the precision of a random score.
    """
    colors = {name: f"C{index}" for index, name in enumerate(dict.fromkeys(trial.detector for trial in trials))}
    titles = {"auroc": "AUROC", "average_precision": "Average precision"}
    titles["precision_at_recall"] = f"Precision at recall {recall:g}"
    figure = Figure(figsize=(12, 3.8), layout="constrained")
    for axes, (metric, title) in zip(figure.subplots(1, 3), titles.items(), strict=True):
        axes.set(title=title, axisbelow=True)
        axes.grid(axis="y", alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
        if any(trial.setting for trial in trials):
            _draw_sweep(axes, trials, metric, colors)
            continue
        if metric == "precision_at_recall":
            _draw_curves(axes, trials, colors)
        else:
            means, deviations = _figures(trials, metric)
            bars = axes.bar(
                [name.replace(",", "\n+ ") for name in colors], means, yerr=deviations, color=list(colors.values())
            )
            axes.bar_label(bars, fmt="%.3f", padding=2)
        axes.axhline(0.5 if metric == "auroc" else chance, color="0.3", linestyle=":", label="chance")
        axes.set_ylim(0, 1.08)
    figure.legend(*figure.axes[-1].get_legend_handles_labels(), loc="outside right center", frameon=False)
    picture = io.BytesIO()
    figure.savefig(picture, format=kind, dpi=100)
    return picture.getvalue()


def _figures(trials: list[Trial], metric: str) -> tuple[list[float], list[float]]:
    return [trial.mean(metric) for trial in trials], [trial.deviation(metric) for trial in trials]


def _draw_curves(axes: Axes, trials: list[Trial], colors: dict[str, str]) -> None:
    for trial in trials:
        curve = np.mean([run.curve for run in trial.runs], axis=0)
        axes.plot(CURVE_RECALLS, curve, color=colors[trial.detector], label=trial.detector)
    axes.set(title="Precision against recall", xlabel="recall")


def _draw_sweep(axes: Axes, trials: list[Trial], metric: str, colors: dict[str, str]) -> None:
    """Values are spaced evenly, in the order given: they may be words, or span decades."""
    name = next(name for trial in trials for name in trial.setting)
    values = list(dict.fromkeys(str(trial.setting[name]) for trial in trials if trial.setting))
    for detector, color in colors.items():
        own = [trial for trial in trials if trial.detector == detector]
        means, deviations = _figures(own, metric)
        if own[0].setting:
            axes.errorbar(range(len(own)), means, deviations, color=color, marker="o", capsize=3, label=detector)
        else:
            axes.axhline(means[0], color=color, linestyle="--", label=detector)
    axes.set_xticks(range(len(values)), values, parse_math=False)
    axes.set_xlabel(name)
