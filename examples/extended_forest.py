"""Axis-parallel cuts leave corridors of low score along the axes, and ghosts where they cross. Oblique cuts do not."""

import matplotlib.pyplot as plt
import numpy as np

from gpuanom import ExtendedIsolationForest, IsolationForest
from gpuanom.evaluation.metrics import CURVE_RECALLS, measure

rng = np.random.default_rng(0)
one_blob = rng.normal(size=(2000, 2))
two_blobs = one_blob + np.repeat([[0, 10], [10, 0]], 1000, axis=0)
# In the corridors that lead from each blob to the ghosts at (0, 0) and (10, 10), at least 4 sd from either blob.
corridor = np.column_stack([rng.uniform(0, 6, 20), rng.normal(0, 0.5, 20)])
planted = np.vstack([corridor, corridor[:, ::-1], 10 - corridor, 10 - corridor[:, ::-1]])
angles = np.linspace(0, 2 * np.pi, 360)
ring = 4 * np.column_stack([np.cos(angles), np.sin(angles)])


def score_map(axes, title, forest, low, high):
    grid = np.stack(np.meshgrid(*[np.linspace(low, high, 120)] * 2), axis=-1)
    scores = forest.anomaly_score(grid.reshape(-1, 2)).reshape(grid.shape[:2])
    axes.set(title=title, aspect="equal")
    return axes.contourf(grid[..., 0], grid[..., 1], scores, np.linspace(0.35, 0.8, 19), cmap="YlOrRd", extend="both")


figure, panels = plt.subplots(2, 3, figsize=(12, 7.2), layout="constrained")
around, curves = panels[:, 2]
for row, (name, kind) in enumerate({"Isolation Forest": IsolationForest, "Extended": ExtendedIsolationForest}.items()):
    forest = kind(n_estimators=500, random_state=0).fit(one_blob)
    score_map(panels[row, 0], f"{name}, one blob", forest, -6, 6)
    panels[row, 0].plot(*ring.T, "k:", linewidth=1)
    on_ring = forest.anomaly_score(ring)
    around.plot(np.degrees(angles), on_ring, label=f"{name}: sd {on_ring.std():.3f}")

    filled = score_map(panels[row, 1], f"{name}, two blobs", forest.fit(two_blobs), -5, 15)
    panels[row, 1].scatter(*planted.T, s=8, c="black")
    scores = forest.anomaly_score(np.vstack([two_blobs, planted]))
    metrics, curve = measure(np.arange(len(scores)) >= len(two_blobs), scores, threshold=0.5, recall=0.8)
    figures = f"AUROC {metrics.auroc:.3f}, precision {metrics.precision_at_recall:.3f} at recall 0.8"
    curves.plot(CURVE_RECALLS, curve, label=f"{name}: {figures}".replace(", ", ",\n"))
    print(f"{name}: sd on the ring {on_ring.std():.4f}; in the corridors {figures}")
around.set(title="Score round the dotted ring", xlabel="degrees", xticks=range(0, 361, 90))
around.margins(y=0.35)
curves.set(title="Finding the black points", xlabel="recall", ylabel="precision", ylim=(0, 1.05))
around.legend(fontsize=9, loc="lower center")
curves.legend(fontsize=9, loc="lower right")
figure.colorbar(filled, ax=panels[:, :2], label="anomaly score", shrink=0.6)
figure.savefig("extended_forest.png", dpi=85)
