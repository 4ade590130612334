"""AUROC against the extension level, against k and against the bandwidth, on clusters of three densities."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import gpuanom

COLUMNS, SPREADS = 6, (0.15, 0.5, 1.5)
rng = np.random.default_rng(0)
parts = []
for spread, center in zip(SPREADS, rng.uniform(-6, 6, (3, COLUMNS)), strict=True):
    # Each cluster's anomalies lie 5 to 8 of its own standard deviations from its centre.
    directions = rng.normal(size=(20, COLUMNS))
    anomalies = directions / np.linalg.norm(directions, axis=1, keepdims=True) * rng.uniform(5, 8, (20, 1))
    rows = center + spread * np.vstack([rng.normal(size=(1000, COLUMNS)), anomalies])
    parts.append(pd.DataFrame(rows).add_prefix("x").assign(label=np.arange(len(rows)) >= 1000))
pd.concat(parts, ignore_index=True).to_parquet("clusters.parquet")

sweeps = [
    (["eif"], "extension_level", range(COLUMNS), "linear"),
    (["lof", "knn"], "n_neighbors", [2, 5, 10, 20, 50, 200, 1000], "log"),
    (["kde"], "bandwidth", [0.01, 0.03, 0.1, 0.3, 1, 3], "log"),
]
figure, panels = plt.subplots(1, 3, figsize=(12, 3.6), sharey=True, layout="constrained")
for axes, (detectors, name, values, scale) in zip(panels, sweeps, strict=True):
    evaluation = gpuanom.evaluate("clusters.parquet", "label", detectors=detectors, sweep={name: values}, seeds=5)
    print(evaluation)
    for detector, own in evaluation.summary.to_pandas().groupby("detector"):
        axes.errorbar(own[name], own["auroc"], own["auroc_sd"], marker="o", capsize=3, label=detector)
    axes.set(xlabel=name, xscale=scale)
    axes.grid(alpha=0.3)
    axes.legend()
panels[0].set_ylabel("AUROC")
figure.savefig("parameter_sweeps.png", dpi=85)
