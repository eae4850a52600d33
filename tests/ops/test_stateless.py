"""The stateless operations, driven by an allocator that is not ours."""

import pytest
import torch
from harness import DEVICE, assert_rows_close, attention, digits_limit, same

from kvquant import merge_attention, ops


class Engine:
    """Two layers, a list of free pages, and prefix hits on whole pages."""

    def __init__(self, backend):
        self.backend, self.free = backend, torch.randperm(16).tolist()
        self.table = torch.full((3, 8), -1, dtype=torch.int32, device=DEVICE)
        self.layers = [ops.allocate(self.table, 16, 1, 32, spec, torch.float16) for spec in ("int4", ("int8", "fp8"))]
        for layer in self.layers:
            layer.pages.fill_(0xFF), layer.recent.fill_(torch.nan)
        self.plan = ops.make_plan(self.layers[0], backend=backend)
        self.lengths, self.floors = [0] * 3, [0] * 3

    def share(self, slot, source, pages):
        self.table[slot, :pages] = self.table[source, :pages]
        self.lengths[slot], self.floors[slot] = 64 * pages, pages

    def plan_step(self, counts):
        for slot, count in counts.items():
            for index in range(self.lengths[slot] // 64, (self.lengths[slot] + count) // 64):
                self.table[slot, index] = self.free.pop()
        lengths, floors = ([x[slot] for slot in counts] for x in (self.lengths, self.floors))
        ops.plan_step(self.plan, list(counts), lengths, list(counts.values()), floors)

    def checked_step(self, counts):
        self.plan_step(counts)
        q, k, v = torch.randn(3, sum(counts.values()), 1, 32, device=DEVICE).half()
        for layer in self.layers:
            ops.check_tables(layer, self.plan)
            stored = [ops.read(layer, slot, self.lengths[slot], self.floors[slot]) for slot in counts]
            out = ops.attend(q, k, v, layer, self.plan, backend=self.backend)
            pieces = (x.split(list(counts.values())) for x in (out, q, k, v))
            for (old_k, old_v), got, queries, new_k, new_v in zip(stored, *pieces, strict=True):
                want, _, spread = attention(queries, torch.cat([old_k, new_k]), torch.cat([old_v, new_v]))
                assert_rows_close(got, want, spread, digits_limit(self.backend, layer.record.name))
        for slot, count in counts.items():
            self.lengths[slot] += count


def test_prefix_hits_have_shared_pages_and_no_recent_tokens(backend):
    engine = Engine(backend)
    engine.checked_step({2: 200})
    prefix = ops.read(engine.layers[0], 2, 192, floor=3)
    engine.share(0, 2, pages=3)
    engine.share(1, 2, pages=2)
    engine.checked_step({0: 1, 2: 1, 1: 70})
    engine.checked_step({1: 1, 0: 3})
    assert same(ops.read(engine.layers[0], 0, 192, floor=3), prefix)


def test_the_checker_names_a_missing_page_and_a_shared_one_that_is_written():
    engine = Engine("reference")
    engine.plan_step({0: 64, 1: 64})
    engine.table[1, 0] = engine.table[0, 0]
    with pytest.raises(ValueError, match="must have one user, got slots 0 and 1"):
        ops.check_tables(engine.layers[0], engine.plan)
    engine.table[1, 0] = 16
    with pytest.raises(ValueError, match=r"table\[1, 0\] must be a page from 0 to 15, got 16"):
        ops.check_tables(engine.layers[0], engine.plan)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([3], [0], [1]), "slots must be from 0 to 2, got 3"),
        (([0, 0], [0, 0], [1, 1]), "slots must all differ"),
        (([0], [0, 0], [1]), "equally long"),
        (([0], [-1], [1]), "lengths must be"),
        (([0], [0], [0]), "counts must be"),
        (([0], [70], [1], [2]), "floors must be from 0 to 1, got 2"),
    ],
)
def test_a_bad_plan_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        ops.plan_step(Engine("reference").plan, *arguments)


def test_tensors_that_do_not_belong_together_are_refused():
    engine = Engine("reference")
    layer, x = engine.layers[0], torch.zeros(1, 1, 32, device=DEVICE).half()
    for field, tensor in (
        ("table", engine.table.long()),
        ("pages", engine.layers[1].pages),
        ("recent", layer.recent[:2]),
    ):
        with pytest.raises(ValueError, match=f"{field} must"):
            ops.attend(x, x, x, layer._replace(**{field: tensor}), engine.plan)


def test_merging_parts_that_saw_nothing():
    outs = torch.tensor([[[0.0], [0.0]], [[0.0], [5.0]]])
    out, lse = merge_attention(outs, torch.tensor([[-torch.inf, -torch.inf], [-torch.inf, 900.0]]))
    assert (out.tolist(), lse.tolist()) == ([[0.0], [5.0]], [-torch.inf, 900.0])
    with pytest.raises(ValueError, match="must have shapes"):
        merge_attention(outs, torch.zeros(2, 3))
