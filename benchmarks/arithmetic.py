"""How many of a model's verdicts change between float32 and another arithmetic."""

import argparse

import numpy as np
from common import describe_machine, print_table

import demur
from demur.base.allocator import keep_freed_memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data", nargs="+")
    parser.add_argument("--other", choices=["int8", "bf16"], default="int8")
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    exact = demur.load(arguments.model, device="cpu", precision="float32")
    other = demur.load(arguments.model, device="cpu", precision=arguments.other)
    other.bf16 = arguments.other == "bf16"  # forced, so that a processor without it emulates it
    rows = []
    for data in arguments.data:
        both = [model.predict(data, cache=True) for model in (exact, other)]
        changed = sum(a.label != b.label for a, b in zip(*both, strict=True))
        unknown = (f"{100 * np.mean([row.unknown for row in found]):.1f}" for found in both)
        rows.append([data, len(both[0]), changed, *unknown])
    print_table(["Data", "Images", "Changed", "Unknown, float32", arguments.other], rows)


if __name__ == "__main__":
    main()
