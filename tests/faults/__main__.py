"""The long campaign: `python -m tests.faults --faults 1000 --messages 200000`."""

import argparse
import math
import sys
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor, as_completed
from pathlib import Path

from tests.faults import campaign
from tests.faults.plan import RECOVERY, SITES, Plan

# Each site's share of the faults, and of the messages.
SHARES = {
    "sqlite": (450, 720),
    "postgres": (350, 230),
    "rabbitmq": (50, 15),
    "sqs": (25, 1),
    "postgres-rabbitmq": (60, 15),
    "postgres_cluster": (40, 14),
    "rabbitmq_cluster": (25, 5),
}
FAULTS_A_ROUND = 120
SILENCE = 40  # Seconds within which Shunter gives up a connection that has gone silent.
FIGURES = ("confirmed", "handled", "repeats", "redriven")


def plans(options):
    all_faults, all_messages = map(sum, zip(*(SHARES[site] for site in options.sites), strict=True))
    for site in options.sites:
        faults = options.faults * SHARES[site][0] / all_faults
        messages = options.messages * SHARES[site][1] / all_messages
        rounds = math.ceil(faults / FAULTS_A_ROUND)
        for number in range(rounds):
            yield Plan(
                site,
                seed=1000 * options.seed + number,
                faults=math.ceil(faults / rounds),
                messages=math.ceil(messages / rounds),
                rate=1.2 * messages / faults,
                rare=0.04 if site == "sqs" else 0.01,
                lease=2,
                gap=0.5,
                jump=300,
                silent_for_good=0.3,
                recovery=RECOVERY + SILENCE,
                until=options.minutes and time.time() + 60 * options.minutes,
            )


def table(results):
    rows = defaultdict(Counter)
    for plan, result in results:
        for site in plan.site, "all":
            rows[site].update(result.figures, faults=result.faults.total())
            rows[site]["breaches"] += sum(map(len, result.breaches.values()))
            rows[site]["longest recovery"] = max(rows[site]["longest recovery"], math.ceil(result.recovery))
    columns = ("faults", *FIGURES, "longest recovery", "breaches")
    yield f"| brokers | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}"
    for site in filter(rows.__contains__, (*SITES, "all")):
        yield f"| {site} | {' | '.join(f'{rows[site][column]:,}' for column in columns)} |"
    yield "\n| fault | times |\n|---|--:|"
    for name, count in sum((result.faults for _, result in results), Counter()).most_common():
        yield f"| {name} | {count} |"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=1000, help="at least so many, over all sites")
    parser.add_argument("--messages", type=int, default=200_000, help="at least so many confirmed")
    parser.add_argument("--minutes", type=float, help="stop the faults after so long, and audit what has run")
    parser.add_argument("--sites", nargs="+", choices=SITES, default=SITES)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--parallel", type=int, default=5, help="rounds at the same time")
    options = parser.parse_args()
    folder, began, results = Path(tempfile.mkdtemp(prefix="shunter-faults-")), time.monotonic(), []
    print(f"Ledgers and logs are kept in {folder}", flush=True)
    with ProcessPoolExecutor(options.parallel) as pool:
        rounds = {
            pool.submit(campaign.run, plan, folder / f"{plan.site}-{plan.seed}"): plan
            # The sites with the fewest messages are the slow ones, and must not be the last to begin.
            for plan in sorted(plans(options), key=lambda plan: plan.messages)
        }
        for future in as_completed(rounds):
            plan = rounds[future]
            try:
                result = future.result()
            except Exception as error:
                result = campaign.Result(Counter(), Counter(), {"the round broke off": [repr(error)]})
            results.append((plan, result))
            print(
                f"{plan.site}-{plan.seed}: {result.faults.total()} faults, {dict(result.figures)}", flush=True
            )
            for promise, examples in result.breaches.items():
                print(f"  {promise} ({len(examples):,}): {examples[:5]}", flush=True)
    print("", *table(results), f"\n{(time.monotonic() - began) / 60:.0f} minutes", sep="\n")
    return any(result.breaches for _, result in results)


if __name__ == "__main__":
    sys.exit(main())
