"""Random operations on a small pool, against a plain dense model."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from harness import (
    FORMAT_ERROR,
    assert_accounts_add_up,
    attention,
    checked_step,
    contents,
    error,
    make_cache,
    qkv,
    same,
    snapshot,
    store,
)
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from kvquant import OutOfPagesError, StepError
from kvquant.kernels import operations
from kvquant.kernels.calls import Inputs

picks = st.integers(0, 99)
counts = st.lists(st.sampled_from([1, 1, 2, 5, 31, 33, 64, 100, 200]), min_size=1, max_size=3)
with_sequences = precondition(lambda self: self.dense)


def ids_of(dense):
    """Each token is named after the bits of its key."""
    return dense[0, :, 0, :4].contiguous().view(torch.int64).flatten().tolist()


class Machine(RuleBasedStateMachine):
    backend = "reference"

    @initialize(fmt=st.sampled_from(list(FORMAT_ERROR)), window=st.sampled_from([None, 20, 97, 400]), seed=picks)
    def start(self, fmt, window, seed):
        torch.manual_seed(seed)
        self.cache = make_cache(self.backend, fmt, layers=2, heads=1, dim=32, max_tokens=640, window=[window, None])
        self.limit, self.dense, self.parked = 2 * FORMAT_ERROR[fmt], {}, []  # a reopened page is quantized twice
        self.published = []
        self.folder = tempfile.TemporaryDirectory()
        self.add()

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()

    def pick(self, number):
        return list(self.dense)[number % len(self.dense)]

    @contextmanager
    def may_refuse(self, kind=OutOfPagesError):
        before = snapshot(self.cache)
        try:
            yield
        except kind:
            assert same(snapshot(self.cache), before)

    def batch(self, first, numbers):
        return {self.pick(first + i): number for i, number in enumerate(numbers)}

    @rule()
    def add(self):
        with self.may_refuse():
            self.dense[self.cache.add_sequence()] = torch.stack(qkv(self.cache, 0)[1:])

    @with_sequences
    @rule(first=picks, numbers=counts)
    def step(self, first, numbers):
        batch = self.batch(first, numbers)
        q, k, v = qkv(self.cache, sum(batch.values()), group=4)
        with self.may_refuse():
            out = checked_step(self.cache, batch, q, k, v)
            pieces = (x.split(list(batch.values())) for x in (out, q, k, v))
            for seq, got, queries, *new in zip(batch, *pieces, strict=True):
                self.dense[seq] = torch.cat([self.dense[seq], torch.stack(new)], 1)
                assert error(got, attention(queries, *self.dense[seq])[0]) < self.limit

    @with_sequences
    @rule(first=picks, numbers=counts, layers=st.integers(0, 2), long=st.sampled_from([0, 0, 150, 330]))
    def abort(self, first, numbers, layers, long):
        batch = self.batch(first, [numbers[0] + long, *numbers[1:]])
        with self.may_refuse((OutOfPagesError, InterruptedError)):
            self.cache.begin_step(batch, hold=True)
            for layer in self.cache.layers[:layers]:
                layer.store(*(100 * x for x in qkv(self.cache, sum(batch.values()))[1:]))
            assert self.cache.abort_step()
            raise InterruptedError

    @with_sequences
    @rule(first=picks, size=st.integers(1, 3), replays=st.integers(0, 2))
    def graph_step(self, first, size, replays):
        """A replay runs the kernels on the layers' tensors, and tells the cache nothing."""
        batch, new = self.batch(first, [1] * size), torch.stack(qkv(self.cache, 3)[1:])
        with self.may_refuse((OutOfPagesError, InterruptedError)):
            self.cache.begin_step(batch, graph_rows=3)
            for layer in self.cache.layers * replays:
                operations.store(self.backend, Inputs(None, *new), layer.storage, layer.plan.schedule)
            if not replays:
                with pytest.raises(StepError, match="not replayed"):
                    self.cache.fork(self.pick(first))
                assert self.cache.abort_step()
                raise InterruptedError
            for row, seq in enumerate(batch):
                self.dense[seq] = torch.cat([self.dense[seq], new[:, row : row + 1]], 1)

    @with_sequences
    @rule(number=picks, rounds=st.integers(2, 6))
    def reuse_as_a_prompt(self, number, rounds):
        seq = self.pick(number)
        length = self.cache.length(seq)
        for _ in range(rounds if self.cache.layers[0].window in (None, 400) and length < 250 else 0):
            with self.may_refuse():
                store(self.cache, seq, *qkv(self.cache, 140)[1:])
                self.cache.truncate(seq, length)

    @with_sequences
    @rule(number=picks)
    def publish(self, number):
        seq = self.pick(number)
        self.cache.publish(seq, ids_of(self.dense[seq]))
        self.published.append(self.dense[seq])

    @precondition(lambda self: self.published)
    @rule(number=picks)
    def start_on_a_prefix(self, number):
        dense = self.published[number % len(self.published)]
        with self.may_refuse():
            seq = self.cache.add_sequence([*ids_of(dense), 0])
            self.dense[seq] = dense[:, : self.cache.length(seq)]

    @with_sequences
    @rule(number=picks)
    def fork(self, number):
        seq = self.pick(number)
        with self.may_refuse():
            new = self.cache.fork(seq)
            self.dense[new] = self.dense[seq]
            assert same(contents(self.cache, new), contents(self.cache, seq))

    @with_sequences
    @rule(number=picks, dropped=st.sampled_from([0, 1, 7, 32, 60, 130, 999]))
    def truncate(self, number, dropped):
        seq = self.pick(number)
        length = max(0, self.cache.length(seq) - dropped)
        with self.may_refuse(ValueError if self.cache.layers[0].window else ()):
            self.cache.truncate(seq, length)
            self.dense[seq] = self.dense[seq][:, :length]

    @with_sequences
    @rule(number=picks, way=st.sampled_from(["free", "offload", "save"]))
    def remove(self, number, way):
        seq = self.pick(number)
        expected = self.dense.pop(seq), contents(self.cache, seq)
        if way == "offload":
            self.parked.append((self.cache.restore, self.cache.offload(seq), *expected))
            return
        if way == "save":
            self.cache.save(seq, path := Path(self.folder.name, str(seq)))
            self.parked.append((self.cache.load, path, *expected))
        self.cache.free(seq)

    @precondition(lambda self: self.parked)
    @rule(number=picks)
    def bring_back(self, number):
        bring, source, dense, expected = self.parked[number % len(self.parked)]
        with self.may_refuse():
            shared = bring == self.cache.restore and self.dense
            seq = bring(source, prefix=self.pick(number)) if shared else bring(source)
            self.dense[seq] = dense
            assert same(contents(self.cache, seq), expected)

    @invariant()
    def holds_the_dense_models_tokens(self):
        assert self.cache.sequences == list(self.dense)
        for seq, dense in self.dense.items():
            assert self.cache.length(seq) == dense.shape[1]
            for layer in self.cache.layers if dense.shape[1] else ():
                assert error(torch.stack(layer.read(seq)), dense[:, -(layer.window or 0) :]) < self.limit

    @invariant()
    def accounts_for_every_page(self):
        assert_accounts_add_up(self.cache)


@pytest.mark.parametrize(
    ("backend", "examples", "steps"),
    [("reference", 80, 50), ("cpu", 50, 50), pytest.param("triton", 4, 20, marks=pytest.mark.slow)],
)
def test_state_machine(backend, examples, steps):
    if backend == "cpu" and torch.cuda.is_available():
        pytest.skip("the tests' tensors are on the GPU")
    machine = type("Machine", (Machine,), {"backend": backend})
    run_state_machine_as_test(machine, settings=settings(max_examples=examples, stateful_step_count=steps))
