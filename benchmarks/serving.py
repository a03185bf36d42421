"""`demur serve` on loopback under 32 clients, beside `predict` on the same files."""

import argparse
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
from common import describe_machine, print_table

import demur
from demur.base.allocator import keep_freed_memory
from demur.datasets.readers.folders import image_files


def wait_for(client):
    for _ in range(600):
        with suppress(httpx.TransportError):
            return client.get("/health").raise_for_status()
        time.sleep(0.1)
    raise SystemExit("The server did not start.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--images", type=int, default=96)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    describe_machine()
    keep_freed_memory()
    paths = list(image_files(arguments.folder))[: arguments.images]
    model = demur.load(arguments.model)
    model.predict(paths[:8])
    start = time.perf_counter()
    expected = model.predict(paths)
    alone = len(paths) / (time.perf_counter() - start)

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "demur", "serve", arguments.model, "--port", str(port)]
    server, rows = subprocess.Popen(command), []
    try:
        with httpx.Client(
            base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False
        ) as client:
            wait_for(client)

            def ask(path):
                return client.post("/predict", files={"files": (path.name, path.read_bytes())})

            for number in range(1, arguments.rounds + 1):
                start = time.perf_counter()
                with ThreadPoolExecutor(32) as clients:
                    replies = list(clients.map(ask, paths))
                rate = len(paths) / (time.perf_counter() - start)
                wrong = sum(
                    not reply.is_success or reply.json()["predictions"][0]["label"] != row.label
                    for reply, row in zip(replies, expected, strict=True)
                )
                memory = psutil.Process(server.pid).memory_info().rss / 1e9
                rows.append([number, f"{rate:.1f}", f"{rate / alone:.0%}", wrong, f"{memory:.2f}"])
    finally:
        server.terminate()
        server.wait()
    print(f"predict: {alone:.1f} images a second\n")
    print_table(["Round", "Images a second", "Of `predict`", "Errors or other answers", "GB"], rows)


if __name__ == "__main__":
    main()
