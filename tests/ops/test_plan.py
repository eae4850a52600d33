"""How a step's work is dealt to the decode workers."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from kvquant.format.layout import COLUMN, HEADER, TASK_UNITS
from kvquant.kernels.calls import Extent
from kvquant.kernels.planning import Sequences
from kvquant.ops.plan import Plan


def planned(lengths, counts, window=None):
    plan = Plan(len(lengths), 1, Extent(window), torch.device("cpu"))
    slots = range(len(lengths))
    plan.fill(Sequences(slots, lengths, counts, [0] * len(lengths), slots))
    header = plan.tensor[0].tolist()
    return plan, header[HEADER.units], plan.tensor[1 : header[HEADER.tasks] + 2, COLUMN.unit].diff()


@given(st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 40)), min_size=1, max_size=70))
def test_the_plan_has_work_for_each_short_task_and_lists_the_chunks(sequences):
    plan, total, units = planned(*zip(*sequences, strict=True))
    assert total == units.sum()
    assert [(x.length, x.tokens) for x in plan.chunks] == [x for x in sequences if x[1] > 16]
    assert plan.fills_pages == any(length % 64 + count >= 64 for length, count in sequences)
    assert (units > 0).sum() == sum(-(-count // 4) for _, count in sequences if count <= 16)
    assert plan.has_chunks == any(count > 16 for _, count in sequences)


def test_one_long_sequence_among_short_ones_is_dealt_like_an_even_batch():
    skewed, even = (planned(lengths, [1] * 64)[1] for lengths in ([131_072] + [2048] * 63, [4064] * 64))
    assert skewed <= 1.05 * even


def test_pages_behind_a_window_are_no_work():
    assert planned([100_000], [1], window=4096)[1] <= 4096 // 64 + 6 + TASK_UNITS


@given(st.lists(st.sampled_from(["same"] * 9 + ["back", "floor", "order", "ask", "stop"]), max_size=80), st.booleans())
def test_a_plan_that_looks_ahead_is_the_plan_of_each_step_alone(changes, windowed):
    plan = Plan(3, 1, Extent(100 if windowed else None), torch.device("cpu"))
    slots, lengths, floors = [0, 1, 2], [30, 90, 1000], [0, 0, 0]
    for change in changes:
        lengths = [length - 5 if change == "back" and length > 5 else length + 1 for length in lengths]
        slots, floors = slots[::-1] if change == "order" else slots, [0, 0, 9] if change == "floor" else floors
        step = Sequences(*[[]] * 5) if change == "stop" else Sequences(slots, lengths, [1] * 3, floors, slots)
        fresh = plan.empty_copy()
        for x in plan, fresh:
            x.fill(step, append=change != "ask")
            assert x.calls == 0
            x.calls.add_(1)
        assert torch.equal(*(x.tensor[: len(step.slots) + 2] for x in (plan, fresh)))
        assert (plan.fills_pages, plan.tasks) == (fresh.fills_pages, fresh.tasks)
