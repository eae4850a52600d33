"""What `kvquant bench` prints: three tables, and what follows from them. The last result is the dense cache's."""

from __future__ import annotations

from typing import Any

from kvquant.cli.common import say, show_kl, show_table
from kvquant.format.units import show_bytes

Result = dict[str, Any]
_BACKENDS = {"triton": "the Triton kernels", "cpu": "the compiled CPU loop", "reference": "the PyTorch reference"}


def _gains_and_costs(ours: Result, dense: Result) -> str:
    speed = dense["microseconds"] / ours["microseconds"]
    pace = f"attends {speed:.1f}x as fast" if speed >= 1 else f"takes {1 / speed:.1f}x as long to attend"
    if "kl" not in ours:
        cost = f"an error of {ours['gaussian_error']:.1%} on random data, where bf16 has {dense['gaussian_error']:.1%}"
    elif dense["kl"]:
        cost = f"a KL of {1e3 * ours['kl']:.3g} millinats, where bf16 has {1e3 * dense['kl']:.3g}"
    else:
        cost = f"a KL of {1e3 * ours['kl']:.3g} millinats"
    return f"it is {ours['saving']:.1f}x smaller than a bf16 cache and {pace}, for {cost}"


def verdict(report: dict[str, Any], on_gpu: bool) -> list[str]:
    """Two or three sentences: the most exact format that saves memory, the smallest one, and what the times mean."""
    *formats, dense = report["results"]
    saving = [x for x in formats if x["saving"] > 1]
    if not saving:
        sentences = [f"Keep a dense cache: at {report['context']:,} tokens, no format here saves memory."]
    else:
        error = "kl" if "kl" in dense else "gaussian_error"
        exact = min(saving, key=lambda x: x[error])
        small = min(saving, key=lambda x: (x["bytes"], x[error]))
        if small is exact:
            sentences = [f"Choose {exact['format']} to save memory: {_gains_and_costs(exact, dense)}."]
        else:
            sentences = [
                f"Choose {exact['format']} for the least error: {_gains_and_costs(exact, dense)}.",
                f"Choose {small['format']} for the most tokens: {_gains_and_costs(small, dense)}.",
            ]
    scope = f"The times are those of attention alone, on {report['hardware']}"
    if report["backend"] == "reference":
        scope += ", with the reference, which exists to be right and not fast"
    elif report["backend"] == "triton" and not on_gpu:
        scope += ", in Triton's interpreter"
    return [*sentences, f"{scope}." if on_gpu else f"{scope}; they say nothing about a GPU."]


def _show_bytes(report: dict[str, Any]) -> None:
    rows = [
        [
            x["format"],
            show_bytes(x["bytes"]),
            show_bytes(x["dense_bytes"]),
            f"{x['saving']:.2f}x",
            f"{x['bits_per_element']:.2f}",
        ]
        for x in report["results"][:-1]
    ]
    title = f"Bytes for {report['batch']} x {report['context']:,} tokens"
    show_table(title, ["format", "held", "dense formula", "saving", "bits per element"], rows)


def _show_errors(results: list[Result]) -> None:
    header = ["format", "attention on Gaussian inputs"]
    rows = [[x["format"], f"{x['gaussian_error']:.4f}"] for x in results]
    if "kl" in results[0]:
        header += ["model's KL (1e-3 nats)", "top-1 agreement"]
        for row, x in zip(rows, results, strict=True):
            row += [show_kl(x), f"{x['top1']:.2%}"]
    rows[-1][0] = "plain bf16"
    show_table("Error", header, rows)


def _show_times(results: list[Result]) -> None:
    dense = results[-1]
    rows = [
        [
            x["format"],
            f"{x['microseconds']:,.1f}",
            f"{x['gb_per_second']:,.1f}",
            f"{dense['microseconds'] / x['microseconds']:.2f}x",
        ]
        for x in results
    ]
    title = f"Decode time of one layer's step, beside PyTorch's fastest dense attention here ({dense['way']})"
    show_table(title, ["format", "microseconds", "GB/s read", "speed against dense"], rows)
    for tuned, settings in (True, "the launch settings from `kvquant tune`"), (False, "the default launch settings"):
        if names := [x["format"] for x in results if x.get("tuned") is tuned]:
            say(f"{', '.join(names)} ran with {settings}{'' if tuned else ': `kvquant tune` may find faster ones'}.")


def show(report: dict[str, Any]) -> None:
    say(f"{report['model']}, with {_BACKENDS[report['backend']]} on {report['hardware']}")
    _show_bytes(report)
    _show_errors(report["results"])
    _show_times(report["results"])
    say("\n" + "\n".join(report["verdict"]))
