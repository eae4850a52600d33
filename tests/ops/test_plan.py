"""How a step's work is dealt to the decode workers."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from kvquant.format import cards
from kvquant.format.layout import Column, Header, record_layout
from kvquant.ops.plan import Plan


def planned(lengths, counts, workers, window=None):
    plan = Plan(len(lengths), workers, window, torch.device("cpu"))
    plan.fill(range(len(lengths)), lengths, counts, [0] * len(lengths), append=True)
    header = plan.tensor[0].tolist()
    return plan, header[Header.SHARE], plan.tensor[1 : header[Header.TASKS] + 2, Column.UNIT].diff()


@given(st.lists(st.tuples(st.integers(0, 200_000), st.integers(1, 40)), min_size=1, max_size=70), st.integers(1, 1056))
def test_the_workers_cover_all_work_with_less_than_a_unit_each_to_spare(sequences, workers):
    plan, share, units = planned(*zip(*sequences, strict=True), workers)
    assert (share - 1) * workers < max(1, units.sum()) <= share * workers
    assert (units > 0).sum() == sum(-(-count // 4) for _, count in sequences if count <= 16)
    assert plan.chunked == any(count > 16 for _, count in sequences)


def test_one_long_sequence_among_short_ones_is_dealt_like_an_even_batch():
    workers = cards.decode_workers(record_layout(128, "int4", "int4"), 8, cards.H100)
    skewed, even = (planned(lengths, [1] * 64, workers)[1] for lengths in ([131_072] + [2048] * 63, [4064] * 64))
    assert skewed <= 1.05 * even


def test_pages_behind_a_window_are_no_work():
    assert planned([100_000], [1], 1, window=4096)[1] <= 4096 // 64 + 6
