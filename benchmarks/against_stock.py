"""The workload table, every engine in one process: python benchmarks/against_stock.py FOLDER"""

import sys
from pathlib import Path

import torch

from hfaccel import cli

RUNS = {
    "workloads": "--engine hfaccel",
    "bulk": "--engine hfaccel --workload bulk --repeats 1",
    "stock": "--engine stock --repeats 0",
    "compiled": "--engine compiled --workload chat",
}


def main(folder: str) -> None:
    torch.backends.cuda.enable_cudnn_sdp(False)  # It plans anew for every length that stock meets.
    for name, options in RUNS.items():
        target = str(Path(folder) / f"{name}_h100.json")
        if status := cli.main(["bench", "--model", "8b", "1b", *options.split(), "--json", target]):
            sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
