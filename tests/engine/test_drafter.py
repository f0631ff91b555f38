"""What is drafted, and how much of it a step takes, with no model."""

import numpy as np

from kvmem_core.engine.drafter import AcceptanceRates, Drafter
from kvmem_core.engine.speculation import WIDTHS, StepCosts, best_width


def ids(*values):
    return np.array([*values], np.int32)


def test_it_proposes_what_followed_the_longest_match():
    context = ids(1, 2, 3, 4, 50, 51, 52, 9, 4, 60, 61, 1, 2, 3, 4)
    draft, chances = Drafter(context, [], AcceptanceRates()).propose(context)
    assert draft[:3] == [50, 51, 52]
    assert chances == sorted(chances, reverse=True)


def test_of_equal_matches_the_one_that_agrees_beyond_a_changed_token_wins():
    context = ids(1, 2, 3, 4, 80, 5, 50, 6, 7, 8, 9, 81, 5, 60, 1, 2, 3, 4, 82, 5)
    assert Drafter(context, [], AcceptanceRates()).propose(context)[0][0] == 50


def test_a_draft_stops_at_the_end_of_an_earlier_conversation():
    context, history = ids(7, 8, 1, 2, 3, 4), [ids(90, 91, 92), ids(1, 2, 3, 4, 5, 6)]
    assert Drafter(context, history, AcceptanceRates()).propose(context)[0] == [5, 6]


def test_text_that_never_repeats_gets_no_draft():
    context = ids(*range(500))
    assert Drafter(context, [], AcceptanceRates()).propose(context) == ([], [])


def test_matches_that_keep_failing_lose_their_chance():
    tokens, drafter, chances = ids(1, 2, 100, 1, 2), Drafter(ids(), [], AcceptanceRates()), []
    for new in range(101, 140):
        chances.append(sum(drafter.propose(tokens)[1][:1]))
        tokens = np.append(tokens, ids(new, 1, 2))
    assert chances[0] > 0.25
    assert chances[-1] == 0


def test_the_history_is_bounded():
    context = ids(1, 2)
    drafter = Drafter(context, [np.arange(10**5, dtype=np.int32)] * 50, AcceptanceRates())
    assert drafter._text.nbytes < 200_000


def test_the_width_follows_the_cost_of_a_token():
    chances = [0.8**n for n in range(1, 16)]
    cheap, dear, hopeless = ([1 + cost * w for w in WIDTHS] for cost in (0.02, 0.3, 1))
    assert best_width(chances, 1, cheap) >= 7
    assert best_width(chances, 1, dear) in (2, 3)
    assert best_width(chances, 1, hopeless) == 0
    assert best_width(chances, 32, dear) == 0


def test_costs_are_measured_for_each_batch_and_a_slow_first_run_does_not_count():
    costs = StepCosts()
    for seconds in (5, 0.01, 0.01):
        costs.note((0, 1), 0, seconds)
        costs.note((0, 1), 2, 1.5 * seconds)
    assert costs.relative((0, 1))[WIDTHS.index(2)] == 1.5
    assert costs.relative((3, 1)) is None


def test_a_width_that_was_dear_twice_is_soon_tried_again_and_one_that_stays_dear_is_not():
    def cost_after(timings, steps):
        costs = StepCosts()
        for width, seconds in [(1, 9)] * timings + [(0, 1)] * steps:
            costs.note((0, 1), width, seconds)
        return costs.relative((0, 1))[1]

    assert cost_after(2, 10) == cost_after(5, 500) == 9
    assert cost_after(2, 50) < 1.1
