"""Accuracy and NLL with and without unlabelled rows, on the same episodes.

    python benchmarks/unlabelled.py MODEL POOL.npz

The unlabelled rows are the queries, except in "other rows", where half of them are unlabelled and the rest are scored.
"By cell", each class of each task counts the same; "by row", each row does.
"""

import numpy as np
import pandas as pd
from label_episodes import OUTSIDE, QUERIES, accuracy_and_nll, draw, interval, model_and_rows, parser_for

from hnp_pyro import HNPClassifier, Model, Pool

POOLS = {
    "even classes": {},
    "Dirichlet(1) shares": {"uneven": True},
    "a third outside": {"outside": 1 / 3},
    "both": {"uneven": True, "outside": 1 / 3},
    "other rows": {},
}


def score(model: Model, context: Pool, unlabelled: Pool, query: Pool) -> np.ndarray:
    """[each cell or each row counting the same, without or with, accuracy or NLL]"""
    query = query.take(query.y != OUTSIDE)
    cell = np.unique(query.task, return_inverse=True)[1] * len(context) + query.y
    probs = [
        HNPClassifier(model).fit(context.x, context.y, context.task, *extra).predict_proba(query.x, query.task)
        for extra in ((), (unlabelled.x, unlabelled.task))
    ]
    weights = 1 / np.bincount(cell)[cell], None
    return np.array([[accuracy_and_nll(each, query.y, weight) for each in probs] for weight in weights])


if __name__ == "__main__":
    parser = parser_for(__doc__, episodes=300)
    parser.add_argument("--queries", type=int, default=QUERIES, help="a class and task")
    args = parser.parse_args()
    model, pool = model_and_rows(args)
    table = {}
    for name, keywords in POOLS.items():
        results = []
        for context, query in draw(pool, args, queries=args.queries, **keywords):
            is_odd = np.arange(len(query)) % 2 == 1
            sides = (query.take(is_odd), query.take(~is_odd)) if name == "other rows" else (query, query)
            results.append(score(model, context, *sides))
        for counted, (without, given) in zip(("cell", "row"), np.moveaxis(results, 0, -1)):
            row = table[f"by {counted}", name] = {}
            for place, (metric, digits) in enumerate({"accuracy": 1, "NLL": 3}.items()):
                row[f"{metric} without"], row[f"{metric} with"] = (
                    each[place].mean().round(digits) for each in (without, given)
                )
                row[f"{metric} change"] = interval(given[place] - without[place], digits)
    print(pd.DataFrame(table).T.sort_index(level=0, sort_remaining=False).to_string())
