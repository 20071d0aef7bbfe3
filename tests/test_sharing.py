"""In classification, a task whose labels the others contradict does little harm."""

import torch
from torch.nn import functional
from torch.testing import assert_close

from hnp_pyro.episode import Points
from hnp_pyro.parts.classification import SHUFFLE_ODDS
from hnp_pyro.parts.prototypes import read_anchor


def test_swapped_labels_lose_their_weight_and_right_ones_keep_it():
    torch.manual_seed(0)
    x = functional.normalize(torch.randn(5, 200) + 0.7 * torch.randn(1, 3, 5, 200), dim=-1)
    y = torch.eye(5)[torch.tensor([[[0, 1, 2, 3, 4], [0, 1, 2, 3, 4], [1, 0, 2, 3, 4]]])]
    odds = torch.tensor(SHUFFLE_ODDS)
    trust = read_anchor(odds, Points(x, y, torch.ones(1, 3, 5).bool(), torch.zeros(1, 3).long())).trust[0]
    assert_close(trust[:2], torch.ones(2, 5), atol=0.1, rtol=0)
    assert trust[2, :2].max() < 0.7 and trust[2, 2:].min() > 0.85


def test_a_second_shuffled_task_is_distrusted_too():
    torch.manual_seed(0)
    x = functional.normalize(torch.randn(8, 200) + 0.7 * torch.randn(1, 6, 8, 200), dim=-1)
    y = torch.stack([torch.eye(8).roll(shift, 0) for shift in (0, 0, 0, 0, 1, 3)])[None]
    points = Points(x, y, torch.ones(1, 6, 8).bool(), torch.zeros(1, 6).long())
    trust = read_anchor(torch.tensor(SHUFFLE_ODDS), points).trust[0]
    assert trust[:4].min() > 0.9 and trust[4:].max() < 0.1
