"""The transformer that sets each hypothesis's hyperparameters from the context, in a few rounds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.episode import Points
from hnp_pyro.parts.attention import mlp
from hnp_pyro.parts.regression.diagnosis import Diagnosis, diagnose
from hnp_pyro.parts.regression.facts import FIXED_FACTS, ROW_FACTS, fixed_facts, row_facts
from hnp_pyro.parts.regression.hyperprior import LEVELS, NAMES, Hyperparameters, Hyperprior
from hnp_pyro.parts.regression.hypothesis import Hypothesis, combined
from hnp_pyro.parts.regression.repeats import Repeats
from hnp_pyro.parts.regression.units import common_units, own_units

WIDTH, ROW_WIDTH, ROUNDS = 64, 16, 6
DAMPING = 0.85, 0.85, 0.3  # of each level's Newton steps, before the transformer corrects them
SURVIVAL = 0.5  # the share of a step that the next Newton step leaves, which stands in for its gradient
FARTHEST = 7.0  # from its prior mean that a hyperparameter goes, in prior deviations
OUTLIER = 5.0  # the surprise at which a row is as likely as not an outlier, before the transformer corrects that
OUTLIER_COST, UNITS_COST = 4.0, 3.0  # the prior's, in nats, of an outlier and of a further task's own units


class Inferred(NamedTuple):
    hypotheses: Hypothesis  # [K, B, ...]
    log_occam: Tensor  # [K, B]: charges each for what was fitted to the context
    log_odds: Tensor  # [K, B]: the transformer's own preference
    temperature: Tensor  # [B]: no hypothesis is the truth, so the evidence is divided by this


class Search(NamedTuple):
    """Where one level's hyperparameters stand, [K, B, tokens, names], in prior deviations from the prior mean."""

    offset: Tensor
    newton: Tensor  # the step up the log posterior
    curvature: Tensor
    log_rate: Tensor  # which falls while the steps change sign


class Level(nn.Module):
    """The layers for one level's tokens: the episode's, the inputs' or the tasks'."""

    def __init__(self, names: int, facts: int, damping: float) -> None:
        super().__init__()
        self.embed, self.mix = nn.Linear(6 * names + facts, WIDTH), mlp(WIDTH, 2 * WIDTH, WIDTH)
        self.head, self.damping = mlp(WIDTH, WIDTH, 3 * names, starts_at_zero=True), damping

    def read(
        self, search: Search, fit: Tensor, complexity: Tensor, loc: Tensor, scale: Tensor, facts: Tensor
    ) -> tuple[Search, Tensor]:
        """The next Newton step, and the tokens that tell of it."""
        offset, curvature = search.offset.detach(), 1 + scale.square() * (fit.abs() + complexity.abs()) / 2
        newton = (scale * (fit - complexity) - offset) / curvature
        agreement = (30 * scale.square() * newton * search.newton).tanh()
        log_rate = search.log_rate + agreement * torch.where(agreement < 0, 0.7, 0.2)
        signs = offset, scale * newton, (fit - complexity).asinh() / 2, curvature.log() / 3, agreement, loc / 3
        return Search(search.offset, newton, curvature, log_rate), self.embed(torch.cat([*signs, facts], -1))

    def step(self, search: Search, tokens: Tensor) -> Search:
        rate, shift, shrinkage = self.head(_normalised(tokens)).chunk(3, -1)
        newton = self.damping * search.log_rate.exp() * (1 + rate) * search.newton
        correction = (shift - shrinkage * search.offset.detach()) / (2 * search.curvature**0.25)
        return search._replace(
            offset=(search.offset.detach().lerp(search.offset, SURVIVAL) + newton + correction).clamp(
                -FARTHEST, FARTHEST
            )
        )


class HyperparameterTransformer(nn.Module):
    """It has a token for the episode, one for each input and one for each task, so it serves any table.

    With its outputs at zero, a round is a damped Newton step up the log posterior of the hyperparameters.
    """

    def __init__(self, hyperprior: Hyperprior, block: nn.Module) -> None:
        super().__init__()
        self.hyperprior, self.block, self.repeats = hyperprior, block, Repeats()
        facts = (fixed + found for fixed, found in zip(FIXED_FACTS, (4, 0, ROW_WIDTH + 2)))
        self.levels: Any = nn.ModuleList(map(Level, map(len, NAMES.values()), facts, DAMPING))
        self.round_tokens = nn.Parameter(0.1 * torch.randn(ROUNDS, WIDTH))
        self.from_episode, self.to_row = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, ROW_WIDTH)
        self.embed_row = mlp(ROW_FACTS, 2 * ROW_WIDTH, ROW_WIDTH)
        self.outlier_head = mlp(ROW_WIDTH, ROW_WIDTH, 1, starts_at_zero=True)
        self.z_head, self.odds_head = (mlp(WIDTH, WIDTH, size, starts_at_zero=True) for size in (4, 1))
        self.tempering = nn.Parameter(torch.tensor(0.0))

    def forward(self, context: Points) -> Inferred:
        hypothesis, log_occam, facts = self._start(context)
        locs, scales = hypothesis.values, [self.hyperprior.table(level)[1].to(context.inputs) for level in LEVELS]
        searches = [Search(*[torch.zeros_like(loc)] * 4) for loc in locs]
        tokens, outlier_chance = [context.inputs.new_zeros(())] * len(LEVELS), hypothesis.outlier
        for round_token in self.round_tokens:
            found = diagnose(hypothesis, context)
            rows = self.embed_row(row_facts(found, outlier_chance, context, hypothesis.units))
            told = _with_findings(facts, found, outlier_chance, rows, context.mask)
            given = zip(self.levels, searches, found.fit, found.complexity, locs, scales, told)
            searches, read = map(list, zip(*(level.read(*rest) for level, *rest in given)))
            tokens = self._attend([new + old / 2 + round_token for new, old in zip(read, tokens)], context.mask)
            searches = [level.step(*rest) for level, *rest in zip(self.levels, searches, tokens)]
            values = (loc + scale * search.offset for loc, scale, search in zip(locs, scales, searches))
            correction = self.outlier_head(rows + self.to_row(_normalised(tokens[2]))[..., None, :])
            outlier_chance = _outlier_chance(found.surprise, correction) * context.mask[..., None]
            hypothesis = hypothesis._replace(
                values=Hyperparameters(*values), expected=found.expected, outlier=outlier_chance / found.variance
            )
            gain_precision = found.gain_precision + 1 / hypothesis.log_gain_variance().exp()
            hypothesis = hypothesis._replace(gain=1 + found.gain_pull / gain_precision)

        log_occam = log_occam - _fitting_cost(searches, hypothesis, found, outlier_chance)
        episode, _, tasks = map(_normalised, tokens)
        temperature = (1 + context.mask.sum((1, 2)) / 10) ** self.tempering.sigmoid()
        log_odds = 3 * self.odds_head(episode)[..., 0, 0]
        return Inferred(hypothesis._replace(z=self.z_head(tasks + episode)), log_occam, log_odds, temperature)

    def _attend(self, tokens: Sequence[Tensor], mask: Tensor) -> list[Tensor]:
        """The episode's token attends to all the others, and they read it: a cost linear in the inputs and tasks."""
        episode, inputs, tasks = tokens
        visible = functional.pad(mask.any(-1), (inputs.shape[-2], 0), value=True)[:, None]
        episode = self.block(episode, torch.cat([inputs, tasks], -2), visible)
        told = self.from_episode(_normalised(episode))
        return [
            each + level.mix(_normalised(each) + told) for level, each in zip(self.levels, (episode, inputs, tasks))
        ]

    def _start(self, context: Points) -> tuple[Hypothesis, Tensor, list[Tensor]]:
        """Each hypothesis at its prior means, the log Occam factor of its units, and the tokens' fixed facts."""
        (batch, tasks, _, inputs), common = context.inputs.shape, common_units(context)
        own, log_volume = own_units(context, common)
        flags = [bool(moves.get("own_units")) for moves in self.hyperprior.hypotheses]
        units = combined(lambda *each: torch.stack(each), *(own if flag else common for flag in flags))
        has_own_units, further_tasks = context.mask.new_tensor(flags), (context.mask.any(-1).sum(-1) - 1).clamp_min(0)
        log_occam = has_own_units[:, None] * (log_volume - UNITS_COST * further_tasks)

        locs = (self.hyperprior.table(level)[0].to(context.inputs)[:, None, None] for level in LEVELS)
        values = Hyperparameters(*(loc.expand(-1, batch, size, -1) for loc, size in zip(locs, (1, inputs, tasks))))
        # Before any fit, a row is expected at its task's median.
        outlier = _outlier_chance(((context.y - own.y_loc) / units.y_scale).float(), 0.0) * context.mask[..., None]
        expected, weight = own.y_loc.expand(outlier.shape), self.repeats(context).expand(outlier.shape)
        unlearned = (outlier.new_zeros(len(flags), batch, *shape) for shape in ((2, 0), (tasks, 0), (tasks, 4)))
        hypothesis = Hypothesis(
            values, units, torch.ones_like(outlier[..., :1, :]), expected, outlier, weight, *unlearned
        )
        return hypothesis, log_occam, fixed_facts(context, units, own, has_own_units)


@torch.no_grad()
def _fitting_cost(searches: list[Search], hypothesis: Hypothesis, found: Diagnosis, outlier_chance: Tensor) -> Tensor:
    """[K, B] nats: by Laplace's method for the hyperparameters and the gains, and by their prior for the outliers."""
    variance = hypothesis.log_gain_variance().exp()
    of_gains = (hypothesis.gain - 1).square() / variance + (variance * found.gain_precision).log1p()
    laplace = sum((each.offset.square() + each.curvature.log()).sum((-2, -1)) for each in searches)
    return (laplace + of_gains.sum((-3, -2, -1))) / 2 + OUTLIER_COST * outlier_chance.sum((-3, -2, -1))


def _with_findings(
    facts: Sequence[Tensor], found: Diagnosis, outlier_chance: Tensor, rows: Tensor, mask: Tensor
) -> list[Tensor]:
    """The episode also reads y's scale and the outliers, a task its embedded rows, and both the surprises' shape."""
    episode, inputs, tasks = facts
    scale, outliers = found.variance[..., 0].log() / 2, outlier_chance.detach().sum((-3, -2))[..., None].log1p()
    size, count = found.surprise.abs().clamp_max(OUTLIER), mask.sum(-1, keepdim=True)
    # Both have a mean of 0 for normal residuals. The first grows with their scale, and the second with their tails.
    shape = (torch.cat([size.square() - 1, 2 * size.square() - 5 * size + 2], -1) * mask[..., None]).sum(-2)
    overall = 3 * shape.sum(-2, keepdim=True) / (count.sum(-2, keepdim=True) + 10)
    mean_row = (rows * mask[..., None]).sum(-2) / count.clamp_min(1)
    of_tasks = torch.cat([tasks, mean_row, (shape / (count + 2)).asinh()], -1)
    return [torch.cat([episode, scale, outliers, overall.asinh()], -1), inputs, of_tasks]


def _outlier_chance(surprise: Tensor, correction: Tensor | float) -> Tensor:
    return (3 * ((surprise.square() / OUTLIER**2 + 1e-4).log() + correction)).sigmoid()


def _normalised(tokens: Tensor) -> Tensor:
    return functional.layer_norm(tokens, (WIDTH,))
