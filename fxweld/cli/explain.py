"""`fxweld explain`: the reports of the prompt's graph, the decode step's and `fxweld.compile`'s."""

import argparse
import functools
import json
from typing import TYPE_CHECKING

import torch
from torch.fx import GraphModule

from fxweld import tracing
from fxweld.cli import loading, page
from fxweld.cli.graph_view import GraphView
from fxweld.engine import api
from fxweld.report import Report

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def run(args: argparse.Namespace) -> int:
    if args.html:
        loading.require_writable(args.html)
    model = loading.model(args)
    loading.require_room(model, args.prompt_tokens + 2)
    views: list[list[GraphView]] = [[], []]
    prompt, decode = _explain_generate(model, args, views if args.html else None)
    programs = _explain_programs(model, args)
    titles = (
        f"The prompt's graph (batch {args.batch}, {args.prompt_tokens} tokens)",
        f"The decode step's graph (batch {args.batch})",
    )
    if args.html:
        sections = list(zip(titles, (prompt, decode), views, strict=True))
        with loading.writing(args.html) as path:
            path.write_text(page.render(args.model, sections[::-1]), encoding="utf-8")
    if args.json:
        reports = {"prompt": prompt, "decode": decode, "compile": programs}
        print(json.dumps({k: json.loads(r.to_json()) for k, r in reports.items()}, indent=2))
        return 0
    for title, report in zip(titles, (prompt, decode), strict=True):
        breaks = "" if report.graph_breaks else "no graph breaks\n"
        print(f"{title}\n{report}\n{breaks}")
    print("With fxweld.compile, the prompt and then the decode step")
    print(*(f"  {site}" for site in programs.sites if site.kind == "program"), sep="\n")
    return 0


def _explain_generate(
    model: "PreTrainedModel", options: argparse.Namespace, views: list[list[GraphView]] | None
) -> list[Report]:
    """Explains the first two calls that `generate` itself makes, with its own arguments."""
    reports: list[Report] = []
    forward = model.forward

    def on_graph(module: GraphModule) -> None:
        if views is not None:
            views[len(reports)].append(GraphView.of(module))

    @functools.wraps(forward)
    def explained(*args: object, **kwargs: object) -> object:
        result, report = tracing.run_and_explain(forward, args, kwargs, on_graph)
        reports.append(report)
        return result

    model.forward = explained
    model.generate(**_two_tokens(model, options))
    del model.forward
    return reports


def _explain_programs(model: "PreTrainedModel", options: argparse.Namespace) -> Report:
    return tracing.explain(api.compile(model).generate, **_two_tokens(model, options))


def _two_tokens(model: "PreTrainedModel", options: argparse.Namespace) -> dict[str, object]:
    ids = torch.zeros(options.batch, options.prompt_tokens, dtype=torch.long, device=model.device)
    return {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "min_new_tokens": 2,
        "max_new_tokens": 2,
        "do_sample": False,
        "num_beams": 1,
        "pad_token_id": 0,
        "disable_compile": True,
    }
