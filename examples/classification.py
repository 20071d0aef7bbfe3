"""Learn how three cameras relate, then tell apart classes never seen in training, from one example a camera."""

import argparse

import numpy as np

import hnp_pyro
from hnp_pyro.data.synthetic import camera_pool

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--variant", choices=["default", "paper"], default="default")
parser.add_argument("--steps", type=int, default=500)
args = parser.parse_args()

pool = camera_pool()
model = hnp_pyro.train(pool, args.variant, steps=args.steps)
print(hnp_pyro.evaluate(model, pool, ways=5, shots=1, episodes=200))

# The foggy camera has no labelled row of these classes: it borrows all it knows from the other two.
new = pool.take(np.isin(pool.y, ["class 37", "class 38", "class 39"]))
known, foggy = new.take((np.arange(len(new)) % 20 < 2) & (new.task != "foggy")), new.take(new.task == "foggy")
classifier = hnp_pyro.HNPClassifier(model).fit(known.x, known.y, task=known.task)
print(f"\nFoggy camera with no examples of its own: {classifier.score(foggy.x, foggy.y, task='foggy'):.0%} correct")
first_row = classifier.predict_proba(foggy.x[:1], task="foggy")[0]
print("Its first row:", ", ".join(f"{name} {p:.2f}" for name, p in zip(classifier.classes_, first_row)))
