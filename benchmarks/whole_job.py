"""Time a local job from the command to the report, optionally killed once, and print how well it ranked.

The job's store must be new. See docs/performance.md.
"""

import argparse
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks.fullsize import print_quality
from lessjob.run.opening import open_run

KILL_DELAY_SECONDS = 0.5


def run_job(job_file, kill_stage=None):
    """Print when each unit finishes. SIGKILL the command after the first unit of `kill_stage`, if given."""
    began = time.perf_counter()
    command = [sys.executable, "-m", "lessjob", "run", job_file]
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr:
            if "progress" not in line:
                print(f"{time.perf_counter() - began:7.1f} s  {line.rstrip()}", flush=True)
            if kill_stage and kill_stage in line and "finished" in line:
                time.sleep(KILL_DELAY_SECONDS)
                for target in (*process.children(recursive=True), process):
                    target.kill()
                return time.perf_counter() - began
        if process.wait() or kill_stage:
            sys.exit(f"The job exited with code {process.wait()}, and was not killed.")
    return time.perf_counter() - began


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", type=Path)
    parser.add_argument("--kill", metavar="STAGE", help="kill the job in this stage's second unit")
    parser.add_argument("--kinds", nargs="+", default=[], metavar="SUBTASK=TRAIT", help="the expected rows")
    args = parser.parse_args(arguments)
    if args.kill:
        print(f"Killed after {run_job(args.job, args.kill):.0f} s.")
    print(f"Finished in {run_job(args.job):.0f} s.")
    run = open_run(str(args.job), [])
    for set_name in run.job.targets if args.kinds else ():
        print_quality(run, set_name, dict(pair.split("=") for pair in args.kinds))


if __name__ == "__main__":
    main()
