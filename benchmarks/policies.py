"""Each policy on recorded workloads, as they were and with their arrivals squeezed or stretched.

python -m benchmarks.policies FOLDER, where the folder has the two traces named below.
"""

import sys
import time
from pathlib import Path

from volery_services.cli.jobs import trace
from volery_services.scheduler import replay
from volery_services.scheduler.state.policy import Policy
from volery_services.scheduler.state.rules import Rules

KTH, NASA = "KTH-SP2-filtered.swf", "NASA-iPSC-1993-3.1-cln.swf.gz"
CASES = [
    (KTH, 1),
    (KTH, 0.9),
    (KTH, 0.99),
    (KTH, 1.01),
    (KTH, 1.2),
    (NASA, 1),
    (NASA, 0.85),
    (NASA, 0.7),
]


def main():
    for name, gaps in CASES:
        recorded = trace.read(Path(sys.argv[1], name))
        jobs = [job._replace(submitted_at=job.submitted_at * gaps) for job in recorded.jobs]
        for policy in ("fcfs", "easy", "default")[gaps != 1 :]:
            began = time.process_time()
            rules = Rules(policy=Policy.parse(policy), keep_jobs_count=1)
            found = replay.figures(jobs, recorded.cpus, rules)
            print(
                f"{name[:4]:4} gaps x{gaps:<4} {policy:7}"
                f"  slowdown {found.mean_bounded_slowdown:8.2f}"
                f"  mean wait {found.mean_wait_s:7.0f} s  longest {found.max_wait_s:7.0f} s"
                f"  in {time.process_time() - began:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
