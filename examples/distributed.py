"""The cache over several ranks, divided by KV heads or by context.

    torchrun --standalone --nproc-per-node 2 examples/distributed.py [--split context]

Only the cache and attention are divided here. A real engine would divide the weights the same way.
"""

from __future__ import annotations

import argparse
import os
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from generate import PROMPTS
from llama import Runner, chat_tokens, load
from torch import Tensor

from kvquant import Layer, PagedQuantCache, merge_attention

CHUNK = 128  # tokens in a prefill step, and in each stretch of context that one rank holds


class SplitByHeads:
    """Tensor parallel. With more ranks than KV heads, each head is replicated and its query heads are divided."""

    def __init__(self, num_kv_heads: int, num_q_heads: int, **options: Any) -> None:
        rank, ranks, group = dist.get_rank(), dist.get_world_size(), num_q_heads // num_kv_heads
        if ranks > num_q_heads:
            raise ValueError(f"there may be at most {num_q_heads} ranks, one per query head, got {ranks}")
        if ranks <= num_kv_heads:
            self.kv = slice(rank * num_kv_heads // ranks, (rank + 1) * num_kv_heads // ranks)
            self.q = slice(self.kv.start * group, self.kv.stop * group)
        else:
            replica, head = divmod(rank, num_kv_heads)
            replicas = len(range(head, ranks, num_kv_heads))
            self.kv = slice(head, head + 1)
            self.q = slice(*(head * group + i * group // replicas for i in (replica, replica + 1)))
        self.cache = PagedQuantCache(num_kv_heads=self.kv.stop - self.kv.start, **options)
        self.layers = [partial(self.attend, layer) for layer in self.cache.layers]
        self.add_sequence, self.length, self.begin_step = (
            self.cache.add_sequence,
            self.cache.length,
            self.cache.begin_step,
        )

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        out = torch.zeros_like(q, memory_format=torch.contiguous_format)
        out[:, self.q] = layer(q[:, self.q], k[:, self.kv], v[:, self.kv])
        dist.all_reduce(out)
        return out


class SplitByContext:
    """One long sequence. One rank stores a step's tokens; the others only attend to the earlier ones that they hold."""

    def __init__(self, **options: Any) -> None:
        self.cache, self.tokens, self.stores = PagedQuantCache(**options), 0, False
        self.layers = [partial(self.attend, layer) for layer in self.cache.layers]
        self.add_sequence = self.cache.add_sequence

    def length(self, seq: int) -> int:
        return self.tokens

    def begin_step(self, counts: dict[int, int]) -> None:
        self.stores = self.tokens // CHUNK % dist.get_world_size() == dist.get_rank()
        self.cache.begin_step(counts, append=self.stores)
        self.tokens += sum(counts.values())

    def attend(self, layer: Layer, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        mine = layer(q, k, v, return_lse=True) if self.stores else layer(q, return_lse=True)
        outs, lses = ([torch.empty_like(x) for _ in range(dist.get_world_size())] for x in mine)
        dist.all_gather(outs, mine[0])
        dist.all_gather(lses, mine[1])
        return merge_attention(outs, lses)[0]


def generate(runner: Runner, prompt: list[int], count: int) -> tuple[list[int], Tensor]:
    """The greedy tokens, and the logits that they came from."""
    seq = runner.cache.add_sequence()
    logits = [runner.step({seq: prompt[start : start + CHUNK]}) for start in range(0, len(prompt), CHUNK)][-1:]
    while len(logits) < count:
        logits.append(runner.step({seq: [int(logits[-1].argmax())]}))
    return torch.cat(logits).argmax(-1).tolist(), torch.cat(logits)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--split", choices=["heads", "context"], default="heads")
    parser.add_argument("--format", default="int8")
    parser.add_argument("--new-tokens", type=int, default=24)
    args = parser.parse_args()

    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    if on_gpus:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if on_gpus else "gloo")
    model, tokenizer = load(device="cuda" if on_gpus else "cpu")
    prompt, kind = chat_tokens(tokenizer, PROMPTS[0]), SplitByHeads if args.split == "heads" else SplitByContext
    split = kind(**model.cache_arguments(), format=args.format, max_tokens=len(prompt) + args.new_tokens)
    answer, _ = generate(Runner(model, split), prompt, args.new_tokens)
    held = split.cache.memory().used_bytes / 2**20
    print(f"rank {dist.get_rank()} holds {held:.1f} MiB: {tokenizer.decode(answer).split(tokenizer.eos_token)[0]!r}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
