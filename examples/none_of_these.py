"""Leave rows of unknown classes unanswered, at the cost of one known row in ten."""

import numpy as np

import hnp_pyro
from hnp_pyro.data.synthetic import camera_pool

pool = camera_pool()
model = hnp_pyro.train(pool, steps=250)  # abstention weighs its validation classes against the labelled rows

new = pool.take(pool.split == "test")
is_taught = np.isin(new.y, np.unique(new.y)[:4])
is_labelled = is_taught & (np.arange(len(new)) % 20 < 2)
known = new.take(is_labelled)
classifier = hnp_pyro.HNPClassifier(model).fit(known.x, known.y, task=known.task)

for name, rows in ("Known classes", new.take(is_taught & ~is_labelled)), ("Other classes", new.take(~is_taught)):
    labels, novelty = classifier.predict(rows.x, rows.task, abstain=0.1), classifier.novelty(rows.x, rows.task)
    unanswered = np.mean([label is None for label in labels])
    print(f"{name}: mean novelty {novelty.mean():.2f}, {unanswered:.0%} answered 'none of these'")
