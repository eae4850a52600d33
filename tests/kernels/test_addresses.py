"""Tensors whose numbers are not what lies at their address: each back end reads them right, or refuses them."""

import pytest
import torch
from harness import DEVICE, contents, make_cache, qkv, same, step

from kvquant import ops


def negating_view(x):
    view = torch.complex(0 * x, -x).conj().imag
    assert view.is_neg()
    return view


class Wrapper(torch.Tensor):
    """Like a DTensor, it has no memory of its own, and operations on it give another."""

    def __new__(cls, x):
        return cls._make_wrapper_subclass(cls, x.shape, dtype=x.dtype, device=x.device)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        return cls(args[0])


@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "alibi_slopes"])
def test_a_negating_view_gives_what_its_numbers_give(backend, name):
    caches = [make_cache(backend, heads=1, dim=32, dtype=torch.float32) for _ in range(2)]
    seq, _ = (cache.add_sequence() for cache in caches)
    for count in 70, 1:
        given = dict(zip("qkv", qkv(caches[0], count, group=1), strict=True))
        given |= {option: torch.rand(1, device=DEVICE) for option in ("sinks", "alibi_slopes")}
        viewed = given | {name: negating_view(given[name])}
        assert same(step(caches[0], {seq: count}, **given), step(caches[1], {seq: count}, **viewed))
    for cache, inputs in zip(caches, (given, viewed), strict=True):
        cache.begin_step({seq: 1})
        cache.layers[0].store(inputs["k"], inputs["v"], q=inputs["q"])
    assert same(*(contents(cache, seq) for cache in caches))


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("k", "q, k and v must have memory of their own, got Tensor, Wrapper and Tensor"),
        ("sinks", "sinks must have memory of its own, got Wrapper"),
        ("alibi_slopes", "alibi_slopes must have memory of its own, got Wrapper"),
    ],
)
def test_an_input_without_memory_is_refused_and_the_step_goes_on(backend, name, message):
    cache = make_cache(backend)
    given = dict(zip("qkv", qkv(cache, 1), strict=True))
    given |= {option: torch.rand(4, device=DEVICE) for option in ("sinks", "alibi_slopes")}
    cache.begin_step({cache.add_sequence(): 1})
    with pytest.raises(TypeError, match=message):
        cache.layers[0](**given | {name: Wrapper(given[name])})
    assert cache.layers[0](**given).isfinite().all()


@pytest.mark.parametrize("name", ["out", "scratch", "recent"])
@pytest.mark.parametrize(
    ("spoil", "kind", "message"), [(Wrapper, TypeError, "have memory"), (torch._neg_view, ValueError, "hold its own")]
)
def test_memory_to_write_to_must_be_plain(name, spoil, kind, message):
    layer = ops.allocate(torch.zeros(1, 1, dtype=torch.int32, device=DEVICE), 1, 1, 32, dtype=torch.float32)
    plan, (q, k, v, out) = ops.make_plan(layer), torch.randn(4, 1, 1, 32, device=DEVICE)
    ops.plan_step(plan, [0], [0], [1])
    given = {"out": out, "scratch": ops.make_scratch(layer, plan, 1), "recent": layer.recent}
    given[name] = spoil(given[name])
    layer = layer._replace(recent=given.pop("recent"))
    with pytest.raises(kind, match=f"{name} must {message}"):
        ops.attend(q, k, v, layer, plan, **given)
