"""What training on a user's data adds to the pretrained model: hypotheses of its own, in that data's units."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional

from hnp_pyro.data.scaling import InputScaler
from hnp_pyro.episode import Points
from hnp_pyro.errors import InputError
from hnp_pyro.parts.attention import task_table
from hnp_pyro.parts.regression.hyperprior import LEVELS, NAMES, Hyperparameters, Hyperprior
from hnp_pyro.parts.regression.hypothesis import Hypothesis
from hnp_pyro.parts.regression.revision import Revision
from hnp_pyro.parts.regression.units import Units

PACE = 2.0  # Adam moves every weight about as far, and logarithms of variances have further to go than most
# Every learned hypothesis starts smooth, unwarped and sure of the units. They differ in the names of `_spread_out`.
START = {"roughness": -5.0, "bend": -4.0, "input_bend": -4.0, "confidence": 2.0, "level": -4.0, "own_slope": -5.0}
FIRST_LOG_ODDS = -8.2  # of each against the inferred ones, so that a briefly trained model is not yet trusted
FLOOR, X_REACH, Y_REACH = -2.0, 2.0, 6.0  # of the warps, in the training data's standard units


class LearnedWaves(nn.Module):
    """The default features: waves of learned frequencies, which a known task shifts and scales in its own way."""

    def __init__(self, inputs: int, tasks: int, waves: int) -> None:
        super().__init__()
        radius = torch.linspace(0.1, 2.4, waves).sinh() * (4.5 / inputs)
        self.frequencies = nn.Parameter(functional.normalize(torch.randn(inputs, waves), dim=0) * radius)
        self.phase, self.log_gain = task_table(tasks, waves), task_table(tasks, waves)

    def forward(self, x: Tensor, task: Tensor) -> Tensor:
        angle, gain = x @ self.frequencies + self.phase[task][..., None, :], self.log_gain[task].exp()[..., None, :]
        return torch.cat([gain * angle.cos(), gain * angle.sin()], -1)


class LearnedHypotheses(nn.Module):
    """`count` for each target column. Their hyperparameters are weights, and they use `size` learned features."""

    def __init__(self, hyperprior: Hyperprior, scaler: InputScaler, size: int, count: int) -> None:
        super().__init__()
        (tasks, columns), self.scaler = scaler.y_offset.shape, scaler
        start, self.levels = START | _spread_out(count, scaler.inputs), nn.ModuleList()
        for level, tokens in zip(LEVELS, (1, scaler.inputs, tasks)):
            values = (torch.as_tensor(start.get(name, getattr(hyperprior, name)[0])) for name in NAMES[level])
            first = torch.stack([each.expand(count) for each in values], -1)[:, None, None]
            self.levels.append(_Paced(first.repeat(1, columns, tokens, 1), hyperprior.table(level)[1].clamp_max(2)))
        # The first hypothesis relies on the learned features. The others start from the kernel.
        reliance = torch.tensor([0.3] + [-3.0] * (count - 1))[:, None, None, None] + torch.tensor([[0.0], [-2.8]])
        self.log_reliance = _Paced(reliance.repeat(1, columns, 1, 1) - math.log(size) / 2, torch.tensor(1.5))
        self.log_scale = _Paced(torch.zeros(columns, 2, size), torch.tensor(1.0))
        self.log_odds = _Paced(torch.full((count, columns), FIRST_LOG_ODDS), torch.tensor(1.5))
        self.refinement = _Paced(torch.zeros(tasks, columns, 2), torch.tensor(0.02))
        self.z = nn.Parameter(torch.zeros(count, columns, 1, 4))
        self.revision, self.size = Revision(size, columns, tasks), size

    def forward(self, context: Points, weight: Tensor) -> tuple[Hypothesis, Tensor]:
        """The hypotheses and their prior log odds [K, B] against the inferred ones. `weight` is each row's."""
        if (width := context.x.shape[-1]) != self.size:
            raise InputError(f"The features are {width} wide, not {self.size}: pass them as default(features=...).")
        column, leading = self._column(context), (len(self.z), *context.task.shape)
        episode, inputs, tasks = (level() for level in self.levels)
        values = Hyperparameters(episode[:, column], inputs[:, column], tasks[:, column[:, None], context.task])
        ones, weight = weight.new_ones(*leading, 1, 1), weight.expand(*leading, -1, 1)
        hypotheses = Hypothesis(
            values,
            self._units(context, column, ones),
            gain=ones,
            expected=context.y.expand_as(weight),
            outlier=torch.zeros_like(weight),
            weight=weight,
            learned_scale=(self.log_reliance() + self.log_scale()).exp()[:, column],
            learned_mean=weight.new_zeros(*leading, width),
            z=self.z[:, column].expand(*leading, -1),
        )
        return hypotheses, self.log_odds()[:, column]

    def _units(self, context: Points, column: Tensor, ones: Tensor) -> Units:
        """The training data's. Each task's are refined, since nearly noiseless tasks must agree closely."""
        place = context.task, column[:, None]
        loc, scale = self.scaler.y_offset[place], self.scaler.y_scale[place]
        shift, stretch = self.refinement()[place].unbind(-1)
        y_loc, y_scale = (ones * each[..., None, None] for each in (loc + scale * shift, scale * stretch.exp()))
        of_x = ones[:, :, :1].expand(-1, -1, -1, -1, self.scaler.inputs)
        return Units(0 * of_x, of_x, FLOOR * of_x, X_REACH * of_x, y_loc, y_scale, FLOOR * ones, Y_REACH * ones)

    def revise(self, seen: Points) -> Hypothesis:
        return self.revision(seen, self._column(seen))

    def _column(self, context: Points) -> Tensor:
        """[B]: which target column each episode is."""
        return torch.arange(len(context.task), device=context.task.device) % self.z.shape[1]


class _Paced(nn.Module):
    """Weights that start at `start`, and follow their gradient PACE times `scale` as readily as others."""

    start: Tensor
    scale: Tensor

    def __init__(self, start: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.register_buffer("start", start)
        self.register_buffer("scale", scale)
        self.move = nn.Parameter(torch.zeros_like(start))

    def forward(self) -> Tensor:
        return self.start + PACE * self.scale * self.move


def _spread_out(count: int, inputs: int) -> dict[str, Tensor]:
    """From wiggly to smooth, with tasks that are alike and unlike in turn, at several levels of noise."""
    place = torch.arange(count)
    relevance = (1.7 - 2 * (place // 2 * 2 + place % 2 / 2) / count) / math.sqrt(inputs)
    is_unlike = place % 2 == 1
    return {
        "relevance": relevance,
        "own_relevance": relevance,
        "shared": torch.where(is_unlike, -3.0, -0.3),
        "own": torch.where(is_unlike, -0.3, -4.5),
        "slope": torch.tensor(-3.0),
        "noise": -6.5 + 4 * (place * 0.618 % 1),
    }
