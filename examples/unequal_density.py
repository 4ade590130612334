"""Four detectors on two clusters of unequal density with scattered outliers, as outlier and as novelty detection."""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.metrics import roc_auc_score

from gpuanom import GLOSH, IsolationForest, KernelDensity, LocalOutlierFactor

CENTERS, SPREADS = np.array([[-3, -3], [2.5, 2.5]]), np.array([0.2, 1.3])
rng = np.random.default_rng(0)


def clusters():
    return np.vstack([rng.normal(center, spread, (500, 2)) for center, spread in zip(CENTERS, SPREADS, strict=True)])


# Half of the outliers lie anywhere. Half lie near the tight cluster, in a gap that would be nothing to the loose one.
scattered = np.vstack([rng.uniform(-7, 7, (200, 2)), rng.uniform(-4.3, -1.7, (200, 2))])
is_outside = (np.linalg.norm(scattered[:, None] - CENTERS, axis=2) > 4 * SPREADS).all(axis=1)
X = np.vstack([clusters(), scattered[is_outside][:15], scattered[is_outside][-15:]])
is_outlier, clean = np.arange(len(X)) >= 1000, clusters()
grid = np.stack(np.meshgrid(*[np.linspace(-7, 7, 120)] * 2), axis=-1)

share = {"contamination": is_outlier.mean()}
detectors = {
    "LOF": LocalOutlierFactor(**share),
    "GLOSH": GLOSH(min_cluster_size=20, **share),
    "KDE": KernelDensity(**share),
    "Isolation Forest": IsolationForest(random_state=0, **share),
}


def show(axes, title, scores, flagged):
    auroc, found = roc_auc_score(is_outlier, scores), (flagged & is_outlier).sum()
    print(f"{title}: AUROC {auroc:.3f}, found {found} of {is_outlier.sum()}")
    axes.scatter(*X.T, s=np.where(is_outlier, 12, 2), c=np.where(is_outlier, "black", "steelblue"))
    axes.scatter(*X[flagged].T, s=55, facecolors="none", edgecolors="orangered", linewidths=0.8)
    axes.set_title(f"{title}\nAUROC {auroc:.3f}, found {found} of {is_outlier.sum()}", fontsize=10)
    axes.set(xlim=(-7, 7), ylim=(-7, 7), xticks=[], yticks=[])


figure, panels = plt.subplots(2, 4, figsize=(12, 6.8), layout="constrained")
for (name, detector), (upper, lower) in zip(detectors.items(), panels.T, strict=True):
    has_neighbors = "novelty" in detector.get_params()

    # Outliers: which rows of a contaminated table are odd?
    flagged = detector.fit_predict(X) == -1
    show(upper, f"{name}, outliers", detector.training_scores_ if has_neighbors else detector.anomaly_score(X), flagged)

    # Novelties: do new rows belong with clean ones?
    detector.set_params(contamination=0.01, **({"novelty": True} if has_neighbors else {})).fit(clean)
    inside = detector.decision_function(grid.reshape(-1, 2)).reshape(grid.shape[:2])
    lower.contourf(grid[..., 0], grid[..., 1], inside, levels=[0, np.inf], colors=["#dbe7f5"])
    show(lower, f"{name}, novelties", detector.anomaly_score(X), detector.predict(X) == -1)
figure.supxlabel("Black: planted. Ringed: flagged. Shaded: where a new row would pass as normal.", fontsize=10)
figure.savefig("unequal_density.png", dpi=85)
