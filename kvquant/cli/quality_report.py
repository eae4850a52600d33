"""What `kvquant quality` prints: its tables, and what follows from them. The first result is the unquantized one's."""

from __future__ import annotations

import json
from typing import Any

from kvquant.cli.common import say, show_kl, show_table

Result = dict[str, Any]
MOST_KL = 0.005  # nats. It is about what a static FP8 cache, which serving engines offer, costs the small models
PASSKEY_SLACK = 0.25  # of the keys that the unquantized cache finds. One of four can be a near-tie


def _keys_found(result: Result) -> int:
    return int(result.get("passkeys_found", 0))


def _fault(result: Result, control: Result) -> str | None:
    if not result["kl"] <= MOST_KL:
        return f"its KL of {1e3 * result['kl']:.3g} millinats is above {1e3 * MOST_KL:g}"
    if _keys_found(result) < (1 - PASSKEY_SLACK) * _keys_found(control) and _keys_found(control) > 1:
        return f"it finds {_keys_found(result)} pass keys, where the unquantized cache finds {_keys_found(control)}"
    return None


def _offer(result: Result) -> str:
    return (
        f"{result['page_bits']:.3g} bits in its pages, a KL of {1e3 * result['kl']:.3g} millinats, and the same top"
        f" token at {result['top1']:.1%} of positions"
    )


def verdict(results: list[Result]) -> list[str]:
    """The smallest cache that does no harm, the most exact one, and those to avoid."""
    control, *caches = results
    faults = {x["name"]: _fault(x, control) for x in caches}
    sound = [x for x in caches if not faults[x["name"]]]
    if sound:
        small, exact = min(sound, key=lambda x: (x["page_bits"], x["kl"])), min(sound, key=lambda x: x["kl"])
        sentences = [f"Choose {small['name']} for the most tokens: {_offer(small)}."]
        if exact is not small:
            sentences.append(f"Choose {exact['name']} for the least error: {_offer(exact)}.")
    else:
        sentences = ["None of these caches is close enough to the unquantized one on this model."]
    sentences += [f"Avoid {name}: {fault}." for name, fault in faults.items() if fault]
    return sentences + [
        f"{x['name']} is this list, for --format in quotes or for format= in Python:\n{json.dumps(x['format'])}"
        for x in caches
        if isinstance(x["format"], list)
    ]


def ranked_layers(results: list[Result]) -> list[int]:
    """Worst first, in the cache with the most error."""
    errors = max(results[1:], key=lambda x: x["kl"])["layer_errors"]
    return sorted(errors, key=errors.get, reverse=True)


def _show_scores(report: dict[str, Any]) -> None:
    rows = [
        [
            x["name"],
            f"{x['bits_per_element']:.2f}",
            f"{x['page_bits']:.2f}",
            show_kl(x),
            f"{x['top1']:.2%}",
            f"{x['perplexity_ratio']:.4f}",
        ]
        for x in report["results"]
    ]
    title = f"{report['windows']} x {report['tokens']:,} tokens of text, scored from position {report['first']}"
    show_table(title, ["cache", "true bits", "page bits", "KL (1e-3 nats)", "top-1", "perplexity ratio"], rows)
    say("True bits count the recent tokens, as a 16-bit model holds them. They fall toward the page bits with length.")
    if report["bits"] is not None:
        say(f"The best list within {report['bits']:g} page bits was chosen on other windows of the text than these.")


def _show_layers(report: dict[str, Any]) -> None:
    caches = report["results"][1:]
    rows = [
        [str(rank), str(layer), *(f"{x['layer_errors'][layer]:.4f}" for x in caches)]
        for rank, layer in enumerate(report["ranked_layers"], 1)
    ]
    show_table("Relative error of attention, worst layer first", ["rank", "layer", *(x["name"] for x in caches)], rows)


def _show_pass_keys(report: dict[str, Any]) -> None:
    results, trials = report["results"], report["passkey_trials"]
    rows = [
        [
            x["name"],
            *(f"{round(share * trials)} of {trials}" for share in x["passkey"].values()),
            f"{x['passkeys_found']} of {x['passkeys_tried']}",
        ]
        for x in results
    ]
    depths = (f"at {depth:.0%}" for depth in results[0]["passkey"])
    show_table(f"Pass keys found, by their depth in {report['tokens']:,} tokens", ["cache", *depths, "in all"], rows)


def show(report: dict[str, Any]) -> None:
    say(f"{report['model']} in {report['dtype']} on {report['device']}, {report['backend']} back end")
    _show_scores(report)
    _show_layers(report)
    if report["passkey_trials"]:
        _show_pass_keys(report)
    say("\n" + "\n".join(report["verdict"]))
