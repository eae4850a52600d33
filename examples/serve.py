"""Continuous batching: requests arrive and finish, find their shared prefix, and wait when the pool is full."""

from __future__ import annotations

import argparse
import random
import time
from collections import deque
from dataclasses import dataclass

from generate import STORY
from llama import Runner, chat_tokens, load

from kvquant import PagedQuantCache, dense_bytes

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
    tokens: list[int]  # the prompt, and then the answer so far
    prompt_length: int
    budget: int


class Server:
    def __init__(self, runner: Runner, stop: int) -> None:
        self.runner, self.cache, self.stop = runner, runner.cache, stop
        self.waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}
        self.reused = self.paused = 0

    def next_tokens(self) -> dict[int, list[int]]:
        return {seq: request.tokens[self.cache.length(seq) :][:CHUNK] for seq, request in self.running.items()}

    def step(self) -> None:
        # A request comes in once no other is in its prompt, so that it finds all that they have published.
        decoding = all(len(tokens) == 1 for tokens in self.next_tokens().values())
        if self.waiting and decoding and len(self.running) < self.cache.max_seqs and self.cache.free_tokens:
            seq = self.cache.add_sequence(self.waiting[0].tokens)
            self.running[seq] = self.waiting.popleft()
            self.reused += self.cache.length(seq)
        while len(self.running) > 1 and not self.cache.fits({seq: len(x) for seq, x in self.next_tokens().items()}):
            seq, newest = self.running.popitem()
            self.cache.free(seq)  # it will find again whichever of its pages the pool can keep
            self.waiting.appendleft(newest)
            self.paused += 1
        choices = self.runner.step(self.next_tokens()).argmax(-1).tolist()
        for (seq, request), token in zip(list(self.running.items()), choices, strict=True):
            self.cache.publish(seq, request.tokens)
            if self.cache.length(seq) == len(request.tokens):
                request.tokens.append(token)
                if token == self.stop or len(request.tokens) == request.prompt_length + request.budget:
                    self.cache.free(seq)
                    del self.running[seq]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--format", default="int4")
    parser.add_argument("--requests", type=int, default=12)
    parser.add_argument("--new-tokens", type=int, default=80, help="the most that a request asks for")
    parser.add_argument("--pool", type=int, default=256, help="tokens; the default is small enough to pause some")
    parser.add_argument("--batch", type=int, default=6)
    parser.add_argument("--max-length", type=int, default=2048, help="what a dense cache would reserve per request")
    args = parser.parse_args()

    model, tokenizer = load()
    rng, questions = random.Random(0), [QUESTIONS[i % len(QUESTIONS)] for i in range(args.requests)]
    prompts = [chat_tokens(tokenizer, question, system=f"Answer from these notes. {STORY}") for question in questions]
    requests = [Request(x, len(x), rng.randint(args.new_tokens // 2 + 1, args.new_tokens)) for x in prompts]
    cache = PagedQuantCache(**model.cache_arguments(), format=args.format, max_tokens=args.pool, max_seqs=args.batch)
    server, start = Server(Runner(model, cache, graph_rows=args.batch), tokenizer.eos_token_id), time.perf_counter()
    server.waiting += requests
    while server.waiting or server.running:
        server.step()
    seconds = time.perf_counter() - start

    answers = [request.tokens[request.prompt_length :] for request in requests]
    for question, answer in zip(questions, answers, strict=True):
        print(f"{question} {tokenizer.decode(answer, skip_special_tokens=True)!r}")
    speed, config = sum(map(len, answers)) / seconds, model.config
    dense = dense_bytes(config.layers, config.kv_heads, config.head_dim, args.max_length, args.batch)
    print(f"\n{speed:.1f} tokens/s on {cache.device}, {server.reused} tokens reused, {server.paused} pauses")
    print(f"{cache.memory().allocated_bytes / 2**20:.1f} MiB, against {dense / 2**20:.1f} MiB reserved at 16 bits")


if __name__ == "__main__":
    main()
