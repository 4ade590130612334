"""How well scores find labelled anomalies."""

from typing import NamedTuple

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve, roc_auc_score

CURVE_RECALLS = np.linspace(0.01, 1, 100)


class Metrics(NamedTuple):
    auroc: float
    average_precision: float
    precision: float  # at the threshold; NaN if nothing is flagged
    recall: float
    precision_at_recall: float  # at the highest threshold that reaches the fixed recall


def measure(is_anomaly: np.ndarray, scores: np.ndarray, threshold: float, recall: float) -> tuple[Metrics, np.ndarray]:
    """The metrics, and the precision at each of `CURVE_RECALLS`. A row without a score is the least strange."""
    ranks = np.unique(np.where(np.isnan(scores), -np.inf, scores), return_inverse=True)[1]  # scores may be infinite
    precisions, recalls, _ = precision_recall_curve(is_anomaly, ranks)
    # The curve runs from the lowest threshold to the highest, so recall falls along it.
    *curve, at_recall = precisions[np.searchsorted(-recalls, 1e-12 - np.append(CURVE_RECALLS, recall), "right") - 1]
    hits = is_anomaly[scores > threshold]
    return Metrics(
        float(roc_auc_score(is_anomaly, ranks)),
        float(average_precision_score(is_anomaly, ranks)),
        float(hits.mean()) if len(hits) else np.nan,
        float(hits.sum() / is_anomaly.sum()),
        float(at_recall),
    ), np.array(curve)
