"""What an engine needs of `ops`: its own pool and buffers, and a plan made on the device."""

import random

import pytest
import torch
from harness import DEVICE, assert_rows_close, attention, digits_limit, same, worst_row_of_sdpa

from kvquant import ops
from kvquant.format.layout import HEADER


def ints(numbers):
    return torch.tensor(numbers, dtype=torch.int32, device=DEVICE)


def plan_rows(plan):
    tasks = int(plan.tensor[0, HEADER.tasks])
    return [plan.tensor[0, : HEADER.calls].tolist(), *plan.tensor[1 : tasks + 2].tolist()]


@pytest.mark.parametrize(
    ("seqs", "reach"), [(1, {}), (9, {"window": 1}), (40, {"window": 700}), (40, {"attention_chunk": 512}), (600, {})]
)
def test_the_device_plans_what_the_host_does(backend, seqs, reach):
    layer = ops.allocate(ints([[0]] * seqs), 1, 1, 32, num_slots=700)
    on_host, on_device = (ops.make_plan(layer, backend=backend, **reach) for _ in range(2))
    rng, marks = random.Random(seqs), ints([[0, 7]] * 700)[:, 0]
    for _ in range(4):
        counts = [rng.choice([0, 1, 1, 2, 4, 5, 13, 16, 17, 300]) for _ in range(seqs)]
        lengths = [rng.choice([rng.randrange(200), rng.randrange(10**5), 64 * rng.randrange(20)]) for _ in counts]
        slots, before = rng.sample(range(1, 700), seqs), marks.tolist()
        padding = rng.choice([seqs, rng.randrange(seqs)])
        if padding < seqs:
            slots[padding], counts[padding] = rng.choice([0, -1, 700]), 1
        starts, ends = ints([0, *counts]).cumsum(0).int(), ints(lengths) + ints(counts)
        column = ints([[slot, 0] for slot in slots])[:, 0]
        ops.plan_on_device(on_device, starts, ends, column, max_count=300, marks=marks, padding_slot=0, backend=backend)

        rows = [row for row in range(padding) if counts[row]]
        slots, lengths, counts = ([x[row] for row in rows] for x in (slots, lengths, counts))
        after = {slot: before[slot] or length // 64 + 1 for slot, length in zip(slots, lengths, strict=True)}
        floors = [min(after[slot] - 1, length // 64) for slot, length in zip(slots, lengths, strict=True)]
        ops.plan_step(on_host, slots, lengths, counts, floors, table_rows=rows)
        assert plan_rows(on_device) == plan_rows(on_host)
        assert marks.tolist() == [after.get(slot, mark) for slot, mark in enumerate(before)]


@pytest.mark.parametrize("spec", ["int4", "exact"])
def test_pages_rings_and_tables_in_an_engines_own_memory(backend, spec):
    """A block holds a page or a ring, at an offset. All other bytes must stay as they were."""
    size, ring = 2 * ops.record_bytes(32, spec, torch.float16), torch.Size(ops.ring_shape(2, 32))
    pool = torch.full((9, 48 + 2 * ring.numel()), 0xFF, dtype=torch.uint8, device=DEVICE)
    table = ints([[7, 3, 5, -1, 99], [7, 3, 2, -1, 99]])[:, :4]
    layer = ops.wrap(
        pool[:, 32 : 32 + size].unflatten(1, (2, -1)),
        pool[:, 32:-16].view(torch.float16).unflatten(1, ring),
        table,
        spec,
    )
    plan, marks, slots = ops.make_plan(layer, backend=backend), ints([0] * 9), [8, 1]
    scratch, lengths = ops.make_scratch(layer, plan, 4, 400), [0, 128]
    for counts in [150, 0], [1, 1], [4, 62], [37, 1], [1, 3]:
        tokens, ends = sum(counts), [length + count for length, count in zip(lengths, counts, strict=True)]
        starts, known = ints([0, counts[0], tokens]), (lengths, counts)
        ops.plan_on_device(
            plan, starts, ints(ends), ints(slots), max_count=max(counts), marks=marks, known=known, backend=backend
        )
        ops.check_tables(layer, plan)
        q, k, v = torch.randn(tokens + 2, 8, 32, device=DEVICE).half().split([4, 2, 2], 1)
        stored = [ops.read(layer, slots[row], lengths[row], 2 * row, table_row=row) for row in range(2)]
        out, buffers = torch.full(q.shape, torch.nan, device=DEVICE).half(), {"scratch": scratch, "backend": backend}
        for queries, lend in (-q, True), (q, False):
            assert ops.attend(queries, k, v, layer, plan, defer_pages=True, lend=lend, out=out, **buffers) is out
            for rows, (old_k, old_v) in zip((slice(counts[0]), slice(counts[0], tokens)), stored, strict=True):
                if len(q[rows]):
                    dense = queries[rows], torch.cat([old_k, k[rows]]), torch.cat([old_v, v[rows]])
                    want, _, spread = attention(*dense)
                    least = max(digits_limit(backend, spec), 2 * worst_row_of_sdpa(*dense) * (len(want) > 16))
                    assert_rows_close(out[rows], want, spread, least)
            assert not out[tokens:].any()
        ops.write_pages([layer], plan, backend=backend)
        lengths = ends
    assert (torch.cat([pool[:, :32], pool[:, -16:]], 1) == 0xFF).all()
    assert (pool[[0, 4, 6]] == 0xFF).all()
    assert same(*(ops.read(layer, slots[row], 128, 2, table_row=row) for row in range(2)))


def test_a_count_above_the_bound_is_padding(backend):
    layer = ops.allocate(ints([[0], [1]]), 2, 1, 32, dtype=torch.float16)
    plan, x = ops.make_plan(layer, backend=backend), torch.randn(4, 1, 32, device=DEVICE).half()
    ops.plan_on_device(plan, ints([0, 1, 4]), ints([1, 3]), ints([0, 1]), max_count=2, backend=backend)
    out = ops.attend(x, x, x, layer, plan, backend=backend)
    assert torch.equal(out, torch.cat([x[:1], 0 * x[1:]]))


def test_what_an_engine_may_get_wrong():
    layer = ops.allocate(ints([[0], [1]]), 2, 1, 32, dtype=torch.float16)
    plan, x = ops.make_plan(layer), torch.zeros(2, 1, 32, device=DEVICE).half()
    pages = layer.pages.new_zeros(2, layer.pages[0].numel() + 8)[:, 8:, None].mT
    cases = {
        "pages must be .* multiple of 16 bytes": lambda: ops.wrap(pages, layer.recent, layer.table, "int8"),
        "pages must be": lambda: ops.wrap(layer.pages, layer.recent, layer.table, "int4"),
        "recent must be": lambda: ops.wrap(
            layer.pages, layer.recent[:1].expand(2, -1, -1, -1, -1), layer.table, "int8"
        ),
        "table must be": lambda: ops.wrap(layer.pages, layer.recent, ints([[0, 1], [2, 3]]).T, "int8"),
        "out must have q's shape": lambda: ops.attend(x, x, x, layer, plan, out=x[:1]),
        "out must be contiguous": lambda: ops.attend(x, x, x, layer, plan, out=x.repeat(1, 2, 1)[:, :1]),
        "scratch must have dtype": lambda: ops.attend(x, x, x, layer, plan, scratch=x),
        "starts must be a contiguous": lambda: ops.plan_on_device(plan, ints([0]), ints([1]), ints([0]), max_count=1),
        "slots must have at most": lambda: ops.plan_on_device(plan, *[ints([0] * 3)] * 3, max_count=1),
        "table_rows must be from 0 to 1": lambda: ops.plan_step(plan, [0], [0], [1], table_rows=[2]),
        "a window or an attention_chunk": lambda: ops.make_plan(layer, window=4, attention_chunk=4),
    }
    for message, call in cases.items():
        with pytest.raises(ValueError, match=message):
            call()


def test_layers_whose_rings_lie_apart_share_a_plan(backend):
    """A chunk, drafts that fill a page, and a chunk that reads it, beside a layer that takes the plan's slots."""
    table = torch.arange(6, dtype=torch.int32, device=DEVICE).view(2, 3)
    plain, *others = (ops.allocate(table, 6, 1, 32, "int4", num_slots=4) for _ in range(3))
    places = [3, 0], [1, 2]
    layers = [plain, *(x._replace(rings=table.new_tensor(rings)) for x, rings in zip(others, places, strict=True))]
    plan, length = ops.make_plan(plain, backend=backend), 0
    for count in 62, 3, 40, 20:
        ops.plan_step(plan, [0, 1], [length] * 2, [count] * 2)
        inputs = torch.randn(3, 2 * count, 1, 32, device=DEVICE).bfloat16()
        first, *outs = (ops.attend(*inputs, x, plan, defer_pages=True, backend=backend) for x in layers)
        ops.write_pages(layers, plan, backend=backend)
        assert all(torch.equal(first, out) for out in outs)
        length += count
    for layer, rings in zip(others, places, strict=True):
        assert torch.equal(layer.recent[rings, :, :, :125], plain.recent[:2, :, :, :125])


def test_compiled_code_refuses_pages_that_are_not_aligned():
    torch._dynamo.reset()
    layer = ops.allocate(torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), 1, 1, 32)
    plan, inputs = ops.make_plan(layer), torch.randn(3, 1, 1, 32, device=DEVICE).bfloat16()
    shifted = layer._replace(pages=layer.pages.new_zeros(layer.pages.numel() + 1)[1:].view_as(layer.pages))
    ops.plan_step(plan, [0], [0], [1])
    with pytest.raises(ValueError, match="multiple of 16 bytes"):
        torch.compile(lambda: ops.attend(*inputs, shifted, plan), backend="eager")()


@pytest.mark.parametrize("count", [1, 130])
@pytest.mark.parametrize("which", range(3))
def test_out_may_be_an_input(backend, which, count):
    results, inputs = [], torch.randn(3, 63 + count, 1, 32, device=DEVICE).bfloat16()
    for aliased in False, True:
        layer = ops.allocate(ints([[0, 1, 2, 3]]), 4, 1, 32, "int4")
        layer.pages.zero_()
        plan = ops.make_plan(layer, backend=backend)
        for start, end in (0, 63), (63, 63 + count):
            own = inputs[:, start:end].clone()
            ops.plan_step(plan, [0], [start], [end - start])
            out = ops.attend(*own, layer, plan, out=own[which] if aliased else None, backend=backend)
        assert (out.data_ptr() == own[which].data_ptr()) == aliased
        results.append([out, layer.pages, layer.recent])
    assert same(*results)
    with pytest.raises(ValueError, match="scratch must have memory of its own"):
        ops.attend(*own, layer, plan, scratch=own.view(-1).view(torch.float32), backend=backend)


@pytest.mark.parametrize("count", [1, 20])
def test_wild_lengths_give_nan_rows_and_spare_the_others(backend, count):
    seqs = 100 if backend != "triton" or DEVICE == "cuda" else 3
    layer = ops.allocate(torch.arange(2 * seqs, dtype=torch.int32, device=DEVICE).view(seqs, 2), 2 * seqs, 1, 32)
    plan, x = ops.make_plan(layer, backend=backend), torch.randn(seqs * count, 1, 32, device=DEVICE).bfloat16()
    ends = ints([2**31 - 1 - 50 * i for i in range(seqs - 1)] + [count])
    ops.plan_on_device(plan, ints(range(seqs + 1)) * count, ends, ints(range(seqs)), max_count=count, backend=backend)
    out = ops.attend(x, x, x, layer, plan, backend=backend)
    assert out[:-count].isnan().all()
    assert out[-count:].isfinite().all()
    assert torch.equal(out[-count], x[-count])


@pytest.mark.parametrize("known", [False, True])
def test_drafts_that_are_planned_on_the_device_fill_every_row_and_their_pages(backend, known):
    """Each sequence is several tasks, and the host may not know that a page fills."""
    layers = [ops.allocate(ints([[0], [1]]), 2, 1, 32) for _ in range(2)]
    inputs, outs = torch.randn(3, 136, 1, 32, device=DEVICE).bfloat16(), []
    for layer, on_device in zip(layers, (False, True), strict=True):
        plan = ops.make_plan(layer, backend=backend)
        ops.plan_step(plan, [0, 1], [0, 0], [55, 55])
        ops.store(*inputs[1:, :110], layer, plan, backend=backend)
        ops.plan_step(plan, [0, 1], [55, 55], [13, 13])
        if on_device:
            guess = {"known": ([40, 40], [13, 13]) if known else None, "backend": backend}
            ops.plan_on_device(plan, ints([0, 13, 26]), ints([68, 68]), ints([0, 1]), max_count=13, **guess)
        out = torch.full_like(inputs[0, 110:], torch.nan)
        outs.append(ops.attend(*inputs[:, 110:], layer, plan, defer_pages=True, out=out, backend=backend))
        assert plan.fills_pages
        assert plan.tasks == 8
        ops.write_pages([layer], plan, backend=backend)
    assert same(*outs)
    assert same(*(layer.pages for layer in layers))
