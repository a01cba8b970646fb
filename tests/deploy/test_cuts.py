import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from maskconv.deploy.cuts import DEEPEST, STEP, next_cut


def searched(loss_at, max_loss):
    losses = {0: loss_at(0)}
    while (cut := next_cut(losses, max_loss)) is not None:
        assert cut not in losses
        assert cut in range(STEP, DEEPEST + 1, STEP)
        losses[cut] = loss_at(cut)
    return losses


def deepest(losses, max_loss):
    return max(cut for cut, loss in losses.items() if loss <= max_loss)


@given(st.floats(1, 300), st.floats(0, 0.9), st.floats(1, 10))
def test_a_square_law_is_solved_in_a_few_fits(scale, base, max_loss):
    def loss_at(cut):
        return base + scale * (cut / 100) ** 2

    losses = searched(loss_at, max_loss)
    everything = {cut: loss_at(cut) for cut in range(0, DEEPEST + 1, STEP)}
    assert deepest(losses, max_loss) == deepest(everything, max_loss)
    assert len(losses) - 1 <= 4


@given(st.lists(st.floats(-5, 100) | st.just(math.inf), min_size=19, max_size=19), st.floats(0.1, 20))
def test_the_search_ends_whatever_the_losses(values, max_loss):
    assert len(searched(lambda cut: values[cut // STEP] if cut else 0, max_loss)) > 1


@pytest.mark.parametrize("beyond", [80, math.inf])
def test_a_cliff_is_approached(beyond):
    assert 40 <= deepest(searched(lambda cut: beyond if cut > 50 else 0, 1), 1) <= 50
