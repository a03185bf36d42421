"""Run by `.ci/run` in the light install: MODEL.onnx, and a folder of class folders."""

import importlib.util
import json
import re
import subprocess
import sys
import urllib.request
from pathlib import Path

MOST_BYTES = 350e6

model, folder = sys.argv[1:]
command = [sys.executable, "-m", "demur"]
assert not any(map(importlib.util.find_spec, ("torch", "timm", "sklearn", "scipy")))
size = sum(file.lstat().st_size for file in Path(sys.prefix).rglob("*"))
assert size < MOST_BYTES, size

lines = subprocess.check_output([*command, "predict", model, folder, "--format", "jsonl"])
rows = list(map(json.loads, lines.splitlines()))
right = sum(row["best_guess"] == Path(row["path"]).parent.name for row in rows)
assert right > 0.9 * len(rows) > 0
subprocess.run([*command, "info", model], check=True)
refused = subprocess.run([*command, "train", folder, "-o", "m"], capture_output=True, text=True)
assert refused.returncode == 2 and "light install" in refused.stderr, refused.stderr

server = subprocess.Popen([*command, "serve", model, "--port", "0"], stderr=subprocess.PIPE)
try:
    url = next(found[0] for line in server.stderr if (found := re.search(rb"http[^;]+", line)))
    part = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\n'
    body = part + Path(rows[0]["path"]).read_bytes() + b"\r\n--x--\r\n"
    headers = {"Content-Type": "multipart/form-data; boundary=x"}
    client = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    reply = client.open(
        urllib.request.Request(f"{url.decode()}/predict", body, headers), timeout=60
    )
    assert json.load(reply)["predictions"][0]["best_guess"] == rows[0]["best_guess"]
    assert b"demur_images_total" in client.open(f"{url.decode()}/metrics", timeout=60).read()
finally:
    server.kill()
print(f"{size / 1e6:.0f} MB; {right} of {len(rows)} images named rightly, and the server agrees.")
