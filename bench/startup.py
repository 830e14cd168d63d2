"""Times the first calls of a new process, after PyTorch's own start.

python -m bench.startup
"""

import json
import statistics
import subprocess
import sys

from bench import command

# As text, since importing anything of ours would be part of what is timed.
SCRIPT = """
import json, time, torch
x, weight = torch.randn(2, 4096, 4096, device="cuda").bfloat16()
ms = {}

def timed(name, function):
    torch.cuda.synchronize()
    start = time.perf_counter()
    function()
    ms[name] = 1e3 * (time.perf_counter() - start)

timed("import and first call", lambda: __import__("torch_ops").linear(x[:8], weight))
from torch_ops import linear
for m in (3, 24, 100, 200):
    timed(f"a new shape, M = {m}", lambda: linear(x[:m], weight))
timed("first use of cuBLASLt", lambda: linear(x[:8], weight, plan="cublaslt"))
print(json.dumps(ms))
"""


def main() -> None:
    arguments = command.start(command.new_parser(__doc__, "startup", rounds=3))
    runs = [
        json.loads(subprocess.check_output([sys.executable, "-c", SCRIPT]))
        for _ in range(arguments.rounds)
    ]
    ms = command.rounded({name: statistics.median(run[name] for run in runs) for name in runs[0]})
    print(*(f"{name:24}{time:8.2f} ms" for name, time in ms.items()), sep="\n")
    command.write_results(arguments.out, [{"ms": ms}])


if __name__ == "__main__":
    main()
