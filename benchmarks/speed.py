"""Speed, on a quiet machine: `ratios` beside a plain PyTorch HNP, and `scale` for large inputs."""

import argparse
import resource
import statistics
import time
import timeit
from collections.abc import Callable

import numpy as np
import torch
from pyro.infer import SVI, Trace_ELBO
from torch import Tensor, nn
from torch.distributions import Normal, kl_divergence

import hnp_pyro
from hnp_pyro import short_cuts
from hnp_pyro.data.synthetic import gp_pool
from hnp_pyro.devices import reuse_freed_memory
from hnp_pyro.model import PLATES
from hnp_pyro.training.optim import FusedAdamW

WIDTH, QUERIES, NZ, NW = 512, 15, 5, 10


def milliseconds(work: Callable[[], object], repeats: int = 21) -> float:
    return 1000 * statistics.median(timeit.repeat(work, number=1, repeat=repeats + 1)[1:])


class PlainHNP(nn.Module):
    """The paper with stock layers, analytic KL terms and no Pyro. Rows are [tasks, ways, rows, WIDTH]."""

    def __init__(self, tasks: int, ways: int) -> None:
        super().__init__()
        self.nu, self.omega = (nn.Parameter(torch.randn(count, 1, WIDTH) / 10) for count in (tasks, ways))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 8, WIDTH, 0, "gelu", batch_first=True, norm_first=True) for _ in "zw"
        )
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 2 * WIDTH) for _ in "zw")

    def infer(self, rows: Tensor, z: Tensor | None = None) -> Normal:
        if z is None:
            output = self.heads[0](self.blocks[0](torch.cat([self.nu, rows.flatten(1, 2)], 1))[:, 0])
        else:
            by_class = rows.movedim(1, 0).flatten(1, 2)
            output = self.heads[1](self.blocks[1](torch.cat([self.omega, by_class], 1))[:, 0] + z.unsqueeze(2))
        return Normal(output[..., :WIDTH], nn.functional.softplus(output[..., WIDTH:]))

    def log_probs(self, over_w: Normal, queries: Tensor) -> Tensor:
        return (queries.flatten(1, 2) @ over_w.rsample((NW,)).mT).log_softmax(-1)

    def loss(self, context: Tensor, target: Tensor) -> Tensor:
        over_z = self.infer(target)
        z = over_z.rsample((NZ,))
        over_w = self.infer(target, z)
        fit = self.log_probs(over_w, target).unflatten(-2, target.shape[1:3]).diagonal(dim1=-3, dim2=-1).sum() / NW
        kl = kl_divergence(over_w, self.infer(context, z)).sum()
        return (kl - fit) / NZ + kl_divergence(over_z, self.infer(context)).sum()

    @torch.no_grad()
    def predict(self, context: Tensor, queries: Tensor) -> Tensor:
        return self.log_probs(self.infer(context, self.infer(context).sample((NZ,))), queries).exp().mean((0, 1))


def random_pool(tasks: int, classes: int, rows: int, width: int) -> hnp_pyro.Pool:
    """Ordered by task, class and row."""
    rng, (task, label, _) = np.random.default_rng(0), np.mgrid[:tasks, :classes, :rows].reshape(3, -1)
    x = rng.random((len(task), width), np.float32)
    for each, prototype in enumerate(rng.random((classes, width), np.float32)):
        x[label == each] += (20 / width) ** 0.5 * prototype
    return hnp_pyro.Pool(x, label=label, task=task)


def ratios(tasks: int, ways: int, shots: int) -> None:
    plain, (context, target) = PlainHNP(tasks, ways), (torch.rand(tasks, ways, n, WIDTH) for n in (shots, QUERIES))
    adam = torch.optim.Adam(plain.parameters(), 1e-4)

    def plain_step() -> None:
        adam.zero_grad()
        plain.loss(context, target).backward()
        adam.step()

    step, predict = milliseconds(plain_step, 9), milliseconds(lambda: plain.predict(context, target))
    print(f"{tasks} tasks, {ways}-way {shots}-shot. Plain PyTorch: step {step:.0f} ms, predict {predict:.1f} ms")
    pool = random_pool(tasks, 3 * ways, shots + QUERIES, WIDTH)
    episode = pool.take(pool.y.astype(int) < ways)
    is_context = np.arange(len(episode)) % (shots + QUERIES) < shots
    for variant, samples in ("paper", (NZ, NW)), ("default", (1, 1)), ("default", (NZ, NW)):
        model = hnp_pyro.build(pool, variant, ways=ways)
        ours = time_ours(model, pool, episode.take(is_context), episode.take(~is_context), *samples)
        print(
            f"  {variant}, trained with Nz, Nw = {samples}: step {ours[0]:.0f} ms ({step / ours[0]:.1f}x), "
            f"fit and predict {ours[1]:.1f} ms ({predict / ours[1]:.1f}x)"
        )


def time_ours(
    model: hnp_pyro.Model, pool: hnp_pyro.Pool, context: hnp_pyro.Pool, query: hnp_pyro.Pool, nz: int, nw: int
) -> tuple[float, float]:
    ways, cells = model.spec.outputs, model.spec.outputs * len(model.spec.tasks)
    episodes = hnp_pyro.episodes(model, pool, batch=1, ways=ways, shots=len(context) // cells)
    elbo = Trace_ELBO(nz, PLATES, vectorize_particles=True)
    svi, classifier = (
        SVI(model.model, model.guide, FusedAdamW(model.parameters(), 1e-5), elbo),
        hnp_pyro.HNPClassifier(model),
    )
    predict = milliseconds(
        lambda: classifier.fit(context.x, context.y, context.task).predict_proba(query.x, query.task)
    )
    reuse_freed_memory()
    with short_cuts.allowed():
        return milliseconds(lambda: svi.step(next(episodes), nw)), predict


def scale(estimator: hnp_pyro.HNPClassifier | hnp_pyro.HNPRegressor, pool: hnp_pyro.Pool) -> None:
    rng = np.random.default_rng(0)
    for rows in (100, 1000, 2500, 10_000):
        context = pool.take(rng.integers(len(pool), size=rows))
        fit = milliseconds(lambda given=context: estimator.fit(given.x, given.y, given.task), 1)
        times = []
        for query in (pool.take(rng.integers(len(pool), size=count)) for count in (100, 10_000, 100_000)):
            times.append(f"{len(query):,}: {milliseconds(lambda q=query: estimator.predict(q.x, q.task), 1):.0f} ms")
        print(f"{pool.kind}, {rows:,} context rows: fit {fit:.0f} ms; queries", ", ".join(times), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "what", choices=["ratios", "scale", "wide"], help="wide: train on 15,000 rows of 4,096 features"
    )
    what = parser.parse_args().what
    if what == "ratios":
        ratios(4, 5, 1)
        ratios(6, 20, 5)
    elif what == "scale":
        classes, functions = random_pool(4, 10, 300, WIDTH), gp_pool(20, rows_per_task=100)
        scale(hnp_pyro.HNPClassifier(hnp_pyro.build(classes)), classes)
        scale(hnp_pyro.HNPRegressor(hnp_pyro.build(functions)), functions.take(functions.episode == "0"))
    else:
        pool, start = random_pool(4, 75, 50, 4096), time.perf_counter()
        steps = hnp_pyro.train(pool).record.training["steps_run"]
        print(f"{steps} steps in {time.perf_counter() - start:.0f} s")
    print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
