"""Generate for a batch of prompts through the cache: python examples/generate.py [--format int4] [PROMPT ...]"""

from __future__ import annotations

import argparse
import time

from llama import Runner, chat_tokens, load

from kvquant import PagedQuantCache

STORY = (
    "The lighthouse at Skerry Point was built in 1871 from granite that came by barge. Its first keeper stayed for"
    " thirty years and wrote down every ship that passed. In the winter of 1893 a storm tore the roof from the boat"
    " house, and for nine days nobody could land with food. The lamp burned whale oil at first, then paraffin, and"
    " from 1952 electricity. The tower is forty metres tall and is painted with three red bands. Seals lie on the"
    " rocks below it in summer, and puffins nest on the cliff to the north. The last keeper left in 1989, when the"
    " light was made automatic. Today the cottage is a museum, which opens from May to September. Visitors can climb"
    " the one hundred and sixty steps to the gallery, from which they can see four islands on a clear day. A ferry"
    " leaves the harbour twice a day, and the crossing takes twenty-five minutes. There is a small cafe beside the"
    " landing, which serves soup and cake. Dogs must stay on a lead because of the birds. The museum keeps the first"
    " keeper's books, the old lens, and a bell that was rung in fog until a horn replaced it in 1910."
)
PROMPTS = [
    f"{STORY}\n\nWhen was the lighthouse built, and from what?",
    f"{STORY}\n\nWrite a short advertisement for a day trip to this place.",
    "Why is the sky blue?",
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--format", nargs="+", default=["int8", "fp8", "int4"])
    parser.add_argument("--new-tokens", type=int, default=64)
    args = parser.parse_args()

    model, tokenizer = load()
    prompts = [chat_tokens(tokenizer, prompt) for prompt in args.prompts]
    room = sum(len(prompt) + args.new_tokens for prompt in prompts)
    for name in args.format:
        cache = PagedQuantCache(**model.cache_arguments(), format=name, max_tokens=room, max_seqs=len(prompts))
        runner, start = Runner(model, cache, graph_rows=len(prompts)), time.perf_counter()
        pending = {cache.add_sequence(): prompt for prompt in prompts}
        answers: dict[int, list[int]] = {seq: [] for seq in pending}
        while pending:
            for seq, token in zip(pending, runner.step(pending).argmax(-1).tolist(), strict=True):
                answers[seq].append(token)
            going = (seq for seq in pending if answers[seq][-1] != tokenizer.eos_token_id)
            pending = {seq: answers[seq][-1:] for seq in going if len(answers[seq]) < args.new_tokens}
        rate = sum(map(len, answers.values())) / (time.perf_counter() - start)
        print(f"\n== {name}, {cache.backend} back end on {cache.device}: {rate:.1f} tokens/s")
        for seq, answer in answers.items():
            print(f"[{cache.length(seq)} tokens] {tokenizer.decode(answer, skip_special_tokens=True)!r}")
        print(cache.memory())


if __name__ == "__main__":
    main()
