"""`python -m tests.fuzz COUNT [FIRST_SEED]` compares so many programs, and lists what differs."""

import collections
import itertools
import sys

import torch

from tests.fuzz import compare


def main(count, first=0):
    torch.set_num_threads(1)
    tally = collections.Counter()
    for seed in itertools.count(first):
        if seed % 500 == 0:  # frees the graphs, but also torch's cache of fake results
            torch.compiler.reset()
        try:
            reports = compare.check(seed)
        except compare.Difference as difference:
            print(f"{difference}{str(difference.__cause__)[:400]}\n", flush=True)
            tally["differences"] += 1
            reports = []
        tally["invalid" if reports is None else "compared"] += 1
        for site in (site for report in reports or () for site in report.sites):
            tally[f"{site.kind} {'fused' if site.fused else 'declined'}"] += 1
        if tally["compared"] == count:
            print(dict(sorted(tally.items())))
            return bool(tally["differences"])


sys.exit(main(*map(int, sys.argv[1:])))
