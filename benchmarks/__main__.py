"""Runs the named benchmarks. By default, prints the table of all features and interfaces."""

import argparse
import importlib
import os
import tempfile

BENCHMARK_NAMES = (
    "algorithms attach charts checkpoints cluster collectives footprint gpu hosts map "
    "restarts scale store sweeps tracking training"
)

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("parts", nargs="*", help=BENCHMARK_NAMES)
with tempfile.TemporaryDirectory() as os.environ["NBDIST_HOME"]:
    for name in parser.parse_args().parts or ["interfaces"]:
        importlib.import_module(f"benchmarks.{name}").main()
