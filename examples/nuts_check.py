"""How good is the amortised guide? Freeze the networks, run NUTS over z and w, and compare the two posteriors."""

import argparse

import pyro
import torch
from pyro import poutine
from pyro.infer import MCMC, NUTS, Predictive
from pyro.infer.autoguide import init_to_value

import hnp_pyro
from hnp_pyro.data.synthetic import camera_pool
from hnp_pyro.model import PLATES
from hnp_pyro.predictive import linear

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=300, help="of training")
parser.add_argument("--samples", type=int, default=120, help="of NUTS, after half as many to warm up")
args = parser.parse_args()

pool = camera_pool()
model = hnp_pyro.train(pool, steps=args.steps).requires_grad_(False)
episode = next(hnp_pyro.episodes(model, pool, seed=1, batch=1, ways=3, shots=1, perturb=False))

pyro.set_rng_seed(0)
draws = {
    name: Predictive(program, num_samples=500, parallel=True, return_sites=["z", "w"])(episode)
    for name, program in (("prior", model.model), ("guide", model.guide))
}
start = poutine.trace(model.guide).get_trace(episode).nodes
initial = init_to_value(values={site: start[site]["value"] for site in "zw"})
kernel = NUTS(model.model, adapt_mass_matrix=False, max_tree_depth=5, max_plate_nesting=PLATES, init_strategy=initial)
mcmc = MCMC(kernel, num_samples=args.samples, warmup_steps=args.samples // 2)
mcmc.run(episode)
draws["NUTS"] = mcmc.get_samples()
# Its gap to the whole chain shows how much of the other gaps is only Monte Carlo error.
draws["half of it"] = {site: chain[args.samples // 2 :] for site, chain in draws["NUTS"].items()}

target = model.embed(episode.target)
probs = {name: linear(target.x, each["w"]).softmax(-1).flatten(0, -5).mean(0) for name, each in draws.items()}
print("\nposterior   log p(true class)   gap to NUTS in class probabilities   task 1's z")
for name, each in draws.items():
    fit, gap = (probs[name] * target.y).sum(-1).log().mean(), (probs[name] - probs["NUTS"]).abs().sum(-1).mean() / 2
    z = zip(*torch.std_mean(each["z"][..., 0, :].flatten(0, -2), 0))
    print(f"{name:11} {fit:17.3f} {gap:36.3f}  ", "  ".join(f"{mean:.2f}±{spread:.2f}" for spread, mean in z))
