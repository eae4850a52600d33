"""The README's figures are those of the committed result files."""

import csv
import re

import torch
from harness import ROOT

from kvquant import PagedQuantCache

FORMATS = ["int4", "int8", "fp8"]
MODELS = ["gpt2", "pythia-410m", "pythia-1.4b", "smollm2-135m-instruct", "smollm2-360m-instruct"]


def result(file, column, **where):
    rows = csv.DictReader((ROOT / "benchmarks" / "results" / f"{file}.csv").read_text(encoding="utf-8").splitlines())
    return next(float(row[column]) for row in rows if all(row[name] == str(value) for name, value in where.items()))


def smaller(spec):
    shape = {"num_layers": 1, "num_kv_heads": 8, "head_dim": 128, "dtype": torch.bfloat16, "device": "cpu"}
    cache = PagedQuantCache(**shape, format=spec, max_tokens=32768, max_seqs=1)
    return 32768 * 8 * 128 * 2 * 2 / (cache.layers[0].storage.pages.nbytes + cache.layers[0].storage.recent.nbytes)


def decode(products, batch, context, tokens=1, kv_heads=8):
    shape = {"batch": batch, "context": context, "tokens": tokens, "q_heads": 32, "kv_heads": kv_heads, "head_dim": 128}
    where = shape | {"products": products, "kernel": "kvquant"}
    return [result("cpu-decode", "speed_against_fastest_peer", **where, format=spec) for spec in FORMATS]


def generate(file, batch, cache="kvquant int4"):
    return [
        result(
            f"cpu-generate-{file}",
            "speed_against_dynamic",
            hardware="AMD EPYC (AVX2), 2 threads",
            batch=batch,
            cache=cache,
        )
    ]


def errors(spec):
    files = [f"quality-{model}" for model in MODELS] + ["long-smollm2-1.7b-instruct-8192"]
    return [result(file, "kl_millinats", cache=f"kvquant {spec}") for file in files]


def share(model):
    ours, peer = (result(f"quality-{model}", "kl_millinats", cache=x) for x in ("kvquant int4", "KIVI (emulated)"))
    return [ours / peer]


def test_every_figure_of_the_table_is_a_measured_one():
    measured = [
        [smaller(spec) for spec in FORMATS],
        [],
        decode("AVX2", 1, 32768),
        decode("AVX-512 VNNI", 1, 32768),
        decode("AVX2", 32, 512),
        decode("AVX-512 VNNI", 2, 4096, kv_heads=32),
        decode("AVX2", 1, 8192, 512),
        generate("short", 1),
        generate("compiled", 1, "kvquant int4, bounded"),
        generate("long", 8),
        [min(errors(spec)) for spec in FORMATS],
        [max(errors(spec)) for spec in FORMATS],
        share("pythia-410m"),
        share("gpt2"),
    ]
    table = (ROOT / "README.md").read_text(encoding="utf-8").split("| Measured |")[1].split("\n\n")[0]
    for line, values in zip(table.splitlines()[2:], measured, strict=True):
        shown = re.findall(r"\d+\.\d+", " ".join(line.split("|")[3:6]))
        decimals = [len(figure.split(".")[1]) for figure in shown]
        assert shown == [f"{value:.{places}f}" for value, places in zip(values, decimals, strict=True)], line
