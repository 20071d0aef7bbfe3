"""Classify a batch better by showing the model the whole batch first, without its labels."""

import numpy as np

import hnp_pyro
from hnp_pyro.data.synthetic import camera_pool

pool = camera_pool()
model = hnp_pyro.train(pool, steps=250)

new = pool.take(pool.split == "test")
is_labelled = np.arange(len(new)) % 20 == 0  # one row a class and camera
known, batch = new.take(is_labelled), new.take(~is_labelled)

classifier = hnp_pyro.HNPClassifier(model)
classifier.fit(known.x, known.y, task=known.task)
print(f"From {len(known)} labelled rows: {classifier.score(batch.x, batch.y, task=batch.task):.1%} correct")
classifier.fit(known.x, known.y, task=known.task, unlabeled=batch.x, unlabeled_task=batch.task)
print(f"With {len(batch)} unlabelled ones too: {classifier.score(batch.x, batch.y, task=batch.task):.1%} correct")
