"""Continuous batching: requests arrive and finish, share a system prompt, and are offloaded when the pool is full."""

from __future__ import annotations

import argparse
import random
import time
from collections import deque
from dataclasses import dataclass, field
from itertools import takewhile

from generate import STORY
from llama import Runner, chat_tokens, load

from kvquant import OutOfPagesError, PagedQuantCache, SavedSequence, dense_bytes

QUESTIONS = [
    "How tall is the tower?",
    "Describe the storm of 1893 in your own words.",
    "Plan a day out there for a family with a dog.",
    "What did the lamp burn over the years?",
    "Write a poem about the first keeper.",
    "What is in the museum?",
]
CHUNK = 128  # prompt tokens that one request may add to a step


@dataclass
class Request:
    arrival: int  # the step at which it comes in
    unfed: list[int]
    budget: int
    answer: list[int] = field(default_factory=list)
    parked: SavedSequence | None = None


class Server:
    def __init__(self, runner: Runner, system: list[int], stop: int) -> None:
        self.runner, self.cache, self.stop = runner, runner.cache, stop
        self.system = self.cache.add_sequence()
        runner.step({self.system: system})
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}
        self.full = False  # once a request is offloaded, none is admitted until another finishes
        self.offloads = 0

    def admit(self) -> None:
        while self.waiting and not self.full:
            request = self.waiting[0]
            try:
                if request.parked:
                    seq = self.cache.restore(request.parked, prefix=self.system)
                else:
                    seq = self.cache.fork(self.system)
            except OutOfPagesError:
                if not self.running:
                    raise
                return
            self.running[seq], request.parked = self.waiting.popleft(), None

    def step(self) -> None:
        self.admit()
        while self.running:
            try:
                logits = self.runner.step({seq: request.unfed[:CHUNK] for seq, request in self.running.items()})
            except OutOfPagesError:  # nothing has changed, so make room and ask again
                if len(self.running) == 1:
                    raise
                seq, newest = self.running.popitem()
                newest.parked, self.full, self.offloads = self.cache.offload(seq), True, self.offloads + 1
                self.waiting.appendleft(newest)
            else:
                return self.collect(logits.argmax(-1).tolist())

    def collect(self, tokens: list[int]) -> None:
        for (seq, request), token in zip(list(self.running.items()), tokens, strict=True):
            request.unfed = request.unfed[CHUNK:]
            if not request.unfed:
                request.unfed = [token]
                request.answer.append(token)
                if token == self.stop or len(request.answer) == request.budget:
                    self.cache.free(seq)
                    del self.running[seq]
                    self.full = False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--new-tokens", type=int, default=80, help="the most that a request asks for")
    parser.add_argument("--pool", type=int, default=192, help="tokens; the default is small enough to force offloading")
    parser.add_argument("--batch", type=int, default=6)
    parser.add_argument("--max-length", type=int, default=2048, help="what a dense cache would reserve per request")
    args = parser.parse_args()

    model, tokenizer = load()
    prompts = [chat_tokens(tokenizer, question, system=f"Answer from these notes. {STORY}") for question in QUESTIONS]
    system = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, zip(*prompts, strict=False))]
    rng = random.Random(0)
    requests = [
        Request(i, prompts[i % len(prompts)][len(system) :], rng.randint(args.new_tokens // 2 + 1, args.new_tokens))
        for i in range(args.requests)
    ]
    cache = PagedQuantCache(
        **model.cache_arguments(), format=args.format, max_tokens=args.pool, max_seqs=args.batch + 1
    )
    start = time.perf_counter()
    server, step = Server(Runner(model, cache, graph_rows=args.batch), system, tokenizer.eos_token_id), 0
    while step < len(requests) or server.waiting or server.running:
        server.waiting += [request for request in requests if request.arrival == step]
        server.step()
        step += 1
    seconds = time.perf_counter() - start

    for i, request in enumerate(requests):
        print(f"{QUESTIONS[i % len(QUESTIONS)]} {tokenizer.decode(request.answer, skip_special_tokens=True)!r}")
    config, generated = model.config, sum(len(request.answer) for request in requests)
    held, reserved = (
        cache.memory().allocated_bytes,
        dense_bytes(config.layers, config.kv_heads, config.head_dim, args.max_length, args.batch),
    )
    print(f"\n{generated / seconds:.1f} tokens/s on {cache.device}, {step} steps, {server.offloads} offloads")
    print(
        f"{held / 2**20:.1f} MiB, against {reserved / 2**20:.1f} MiB"
        f" for {args.batch} x {args.max_length} tokens reserved at 16 bits"
    )


if __name__ == "__main__":
    main()
