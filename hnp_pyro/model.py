"""The Heterogeneous Neural Process: Eq. 2 to 4 of Shen et al. (2023).

    for each task m:   z[m] ~ p(z | context of m)
                       w[m] ~ p(w | z[m], contexts of all tasks)
      for each target:    y ~ likelihood(features(x) . w[m])

A model may first draw a hypothesis h ~ p(h | contexts of all tasks) for the whole episode, which the paper does not. It
sets the features and the units of y. The guide is the same hierarchy, shown the targets too. docs/model.md sets each
equation beside its code.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import pyro
import torch
from pyro import poutine
from torch import Tensor, nn

from hnp_pyro.contract import Model, Predictor, Settings, Spec
from hnp_pyro.episode import Episode, Points
from hnp_pyro.predictive import ByColumn, Predictive, linear, unwarped, view_like

PLATES = 3  # tasks, episodes and samples of w; an ELBO puts its samples of z to their left


class HNP(Model):
    """Each part is a module that is passed in, and can be replaced by assigning to its attribute."""

    def __init__(
        self,
        spec: Spec,
        settings: Settings,
        *,
        features: nn.Module,  # (x, task) -> [B, M, N, F]
        z_prior: nn.Module,  # (context) -> p(z | C[m]), event [Z]
        w_prior: nn.Module,  # (z, context) -> p(w | z[m], C[1:M]), event [O, F]
        likelihood: nn.Module,  # (f, z, context) -> p(y | f), event [O]
        z_guide: nn.Module,  # (context, target) -> q(z | ...)
        w_guide: nn.Module,  # (z, context, target) -> q(w | z[m], ...)
        h_prior: nn.Module | None = None,  # (context) -> p(h | C[1:M]), a Categorical
        h_guide: nn.Module | None = None,  # (context, target) -> q(h | ...)
        prediction_samples: tuple[int, int] = (5, 10),  # Nz and Nw when predicting
    ) -> None:
        super().__init__(spec, settings)
        self.features, self.likelihood = features, likelihood
        self.z_prior, self.w_prior = z_prior, w_prior
        self.z_guide, self.w_guide = z_guide, w_guide
        self.h_prior, self.h_guide = h_prior, h_guide
        self.prediction_samples = prediction_samples

    def model(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        """Eq. 2 and 3. Under `poutine.uncondition` it draws y instead of observing it."""
        self.declare_parameters()
        from_guide = episode.handover.pop(self._handover_key(), None)
        context, target = from_guide or self._embed(episode)
        episodes = each_episode(target)
        if self.h_prior is not None:
            with episodes:
                pyro.factor("context", self.h_prior.log_evidence(context))  # type: ignore[operator]
                with poutine.scale(scale=kl_weight):
                    h = pyro.sample("h", self.h_prior(context))
            context, target = self._given(h, context, target)
        with episodes, tasks_of(target, episode.weight):
            with poutine.scale(scale=kl_weight):
                z = pyro.sample("z", self.z_prior(context))
            with average_over(w_samples):
                with poutine.scale(scale=kl_weight):
                    w = pyro.sample("w", self.w_prior(z, context))
                rows = unwarped(self.likelihood(linear(target.x, w), z, context), target)
                pyro.sample("y", rows.mask(target.mask).to_event(1), obs=self._columns(episode.target).y)

    def guide(self, episode: Episode, w_samples: int = 1, kl_weight: float = 1.0) -> None:
        """The variational posteriors of Eq. 4."""
        context, target = episode.handover[self._handover_key()] = self._embed(episode)
        with each_episode(target), poutine.scale(scale=kl_weight):
            if self.h_guide is not None:
                context, target = self._given(pyro.sample("h", self.h_guide(context, target)), context, target)
            with tasks_of(target, episode.weight):
                z = pyro.sample("z", self.z_guide(context, target))
                with average_over(w_samples):
                    pyro.sample("w", self.w_guide(z, context, target))

    @torch.inference_mode()
    def condition(self, context: Points) -> Predictor:
        """Eq. 3 as a function of the query inputs. It is never given their y."""
        parts = self.features, self.z_prior, self.w_prior, self.likelihood
        predictive = Predictive(*parts, self.h_prior, self.embed(context), *self.prediction_samples)
        return predictive if self.h_prior is None else ByColumn(predictive, context.y.shape[-1])

    def embed(self, points: Points) -> Points:
        """The points with x replaced by its features."""
        points = self._columns(points)
        return replace(points, x=self.features(points.x, points.task), inputs=points.x)

    def _columns(self, points: Points) -> Points:
        """Each target column has hypotheses of its own, so it is an episode of its own."""
        return points if self.h_prior is None else points.by_column()

    def _given(self, h: Tensor, context: Points, target: Points) -> tuple[Points, Points]:
        seen = context.once(self.h_prior.given, h)  # type: ignore[union-attr, arg-type]
        return seen, target.once(view_like, seen)

    @property
    def z_size(self) -> int:
        """Z, for parts that need it when they are built."""
        return self.z_prior(self._blank_context()).event_shape[0]

    @property
    def feature_size(self) -> int:
        """F, the length of one output's w."""
        return self._blank_context().x.shape[-1]

    def _blank_context(self) -> Points:
        context = self.embed(Points.blank(self.spec.width, self.spec.outputs, self.device))
        return context if self.h_prior is None else self._given(context.task, context, context)[0]

    def _embed(self, episode: Episode) -> tuple[Points, Points]:
        return self.embed(episode.context), self.embed(episode.target)

    def _handover_key(self) -> tuple[nn.Module, bool]:
        return self, torch.is_grad_enabled()


def each_episode(target: Points) -> pyro.plate:
    return pyro.plate("episodes", len(target.mask), dim=-2)


@contextmanager
def tasks_of(target: Points, weight: Tensor | float) -> Iterator[None]:
    """The product over m in Eq. 2. A task without targets does not count."""
    has_targets = target.mask.any(-1)
    if isinstance(weight, Tensor) and weight.dim() == 2:
        weight = weight.repeat_interleave(len(has_targets) // len(weight), 0)  # for each column's episode
    with (
        pyro.plate("tasks", has_targets.shape[1], dim=-1),
        poutine.mask(mask=has_targets),  # type: ignore[call-overload]
        poutine.scale(scale=weight),
    ):
        yield


@contextmanager
def each_task(episode: Episode) -> Iterator[None]:
    """Every task of every episode."""
    with each_episode(episode.target), tasks_of(episode.target, episode.weight):
        yield


@contextmanager
def average_over(w_samples: int) -> Iterator[None]:
    """The inner expectation of Eq. 4: Nw samples of w for each sample of z."""
    with pyro.plate("w_samples", w_samples, dim=-3), poutine.scale(scale=1 / w_samples):
        yield
