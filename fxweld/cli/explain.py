"""`fxweld explain`: the reports of the prompt's graph and of the decode step's."""

import argparse
import functools
import json
from typing import Any

import torch

from fxweld import tracing
from fxweld.cli import loading
from fxweld.report import Report


def run(args: argparse.Namespace) -> int:
    model = loading.model(args)
    loading.require_room(model, args.prompt_tokens + 2)
    prompt, decode = _explain_generate(model, args.batch, args.prompt_tokens)
    if args.json:
        reports = {"prompt": prompt, "decode": decode}
        print(json.dumps({k: json.loads(r.to_json()) for k, r in reports.items()}, indent=2))
        return 0
    for title, report in (
        (f"The prompt's graph (batch {args.batch}, {args.prompt_tokens} tokens)", prompt),
        (f"The decode step's graph (batch {args.batch})", decode),
    ):
        breaks = "" if report.graph_breaks else "no graph breaks\n"
        print(f"{title}\n{report}\n{breaks}")
    return 0


def _explain_generate(model: Any, batch: int, tokens: int) -> list[Report]:
    """Explains the first two calls that `generate` itself makes, with its own arguments."""
    reports = []
    forward = model.forward

    @functools.wraps(forward)
    def explained(*args: Any, **kwargs: Any) -> Any:
        result, report = tracing.run_and_explain(forward, args, kwargs)
        reports.append(report)
        return result

    model.forward = explained
    ids = torch.zeros(batch, tokens, dtype=torch.long, device=model.device)
    model.generate(
        ids,
        attention_mask=torch.ones_like(ids),
        min_new_tokens=2,
        max_new_tokens=2,
        do_sample=False,
        num_beams=1,
        pad_token_id=0,
        disable_compile=True,
    )
    return reports
