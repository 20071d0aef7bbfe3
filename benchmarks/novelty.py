"""Telling rows of other classes from those of the context's, with half of the queries from each.

    python benchmarks/novelty.py MODEL POOL.npz [--untrained]

Prints the AUROC of each score within an episode, and what abstaining at a few rates gives up and catches.
"""

import numpy as np
import pandas as pd
from label_episodes import OUTSIDE, draw, interval, model_and_rows, parser_for
from scipy.spatial.distance import cdist
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import normalize

from hnp_pyro import HNPClassifier, Pool

RATES = 0.01, 0.05, 0.2


def to_nearest_centroid(known: np.ndarray, y: np.ndarray, x: np.ndarray, metric: str) -> np.ndarray:
    return cdist(x, [known[y == each].mean(0) for each in np.unique(y)], metric).min(1)


def scores(classifier: HNPClassifier, context: Pool, query: Pool) -> dict[str, np.ndarray]:
    points, inputs, rows = classifier.conditioned_.beside(query.x, query.task)
    known, y = points.x[points.mask].cpu().numpy(), points.y[points.mask].argmax(1).cpu().numpy()
    scaled = inputs[0][rows >= 0][rows[rows >= 0].argsort()].cpu().numpy()
    unit_context, unit_query = normalize(context.x.astype(float)), normalize(query.x.astype(float))
    return {
        "novelty": classifier.novelty(query.x, query.task),
        "maximum probability": -classifier.predict_proba(query.x, query.task).max(1),
        "cosine to centroid": to_nearest_centroid(unit_context, context.y, unit_query, "cosine"),
        "cosine to centroid, model's scaling": to_nearest_centroid(known, y, scaled, "cosine"),
        "distance to centroid, model's scaling": to_nearest_centroid(known, y, scaled, "euclidean"),
    }


if __name__ == "__main__":
    parser = parser_for(__doc__, episodes=300)
    parser.add_argument("--untrained", action="store_true", help="score the untrained prior on the same rows")
    args = parser.parse_args()
    trained, pool = model_and_rows(args)
    model = None if args.untrained else trained
    areas, shares = [], []
    for context, query in draw(pool, args, outside=0.5):
        classifier, is_outside = HNPClassifier(model).fit(context.x, context.y, context.task), query.y == OUTSIDE
        areas.append(
            {name: 100 * roc_auc_score(is_outside, s) for name, s in scores(classifier, context, query).items()}
        )
        flagged = [classifier.is_novel(query.x, query.task, rate) for rate in RATES]
        shares.append([[100 * each[~is_outside].mean(), 100 * each[is_outside].mean()] for each in flagged])
    auroc = pd.DataFrame(areas)
    lead = {name: [interval(auroc[name], 1), interval(auroc["novelty"] - auroc[name], 2)] for name in auroc}
    print(pd.DataFrame(lead, ["AUROC %", "novelty's lead"]).T.to_string(), end="\n\n")
    print(pd.DataFrame(np.mean(shares, 0), RATES, ["known rows given up %", "outside rows caught %"]).round(1))
