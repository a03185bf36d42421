"""Running a manual's commands and code as they are printed, on small data."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack

from support import chequered, photo, tiles, tinted, write_classes, write_images, write_parts

from demur.networks.backbones import pretrained


def blocks(page, languages="sh|python"):
    return re.findall(rf"```({languages})\n(.*?)```", page, re.DOTALL)


def enter_small_world(folder, monkeypatch, weights):
    """Every file that the examples name; and each pretrained backbone is the tiny one."""
    classes = ("cardboard", "glass", "metal", "paper", "plastic", "trash")
    write_classes(folder / "trashnet/train", 15, classes, side=40)
    write_classes(folder / "trashnet/test", 25, classes, side=40, seed=1)
    write_images(folder / "flowers/daisy", chequered(10))
    write_classes(folder / "month", 5, classes, side=40, seed=2)
    pale = tinted(25, classes=1, side=40, seed=4)[0] + (150, 130, 0)  # as alike as a class is
    write_images(folder / "month/batteries", pale.clip(0, 255).astype("uint8"))
    write_parts(folder / "parts")
    write_images(folder / "good", tiles(25))
    shutil.copytree(folder / "trashnet/train", folder / "photos")
    shutil.copytree(folder / "trashnet/test/glass", folder / "new")
    for name in ("photo.jpg", "a.jpg", "b.png"):
        photo().save(folder / name)
    monkeypatch.chdir(folder)
    monkeypatch.setattr(pretrained, "fetch", lambda *_: weights)


def follow(examples, run):
    """Returns what the server replied to `curl`."""
    replies = []
    with ExitStack() as servers:
        for language, text in examples:
            if language == "python":
                exec(text, {})
                continue
            for line in text.splitlines():
                program, *arguments = shlex.split(line, comments=True)
                if arguments[0] == "serve":
                    address = _serve(arguments, servers)
                elif program in ("cp", "mv", "mkdir"):
                    subprocess.run([program, *arguments], check=True)
                elif program == "curl":
                    command = [*shlex.split(line.replace("127.0.0.1:8000", address)), "--noproxy"]
                    replies.append(json.loads(subprocess.check_output([*command, "*"], timeout=60)))
                else:
                    code, _, err = run(*arguments)
                    assert code == 0, f"{line}\n{err}"
    return replies


def _serve(arguments, servers):
    command = [sys.executable, "-m", "demur", *arguments, "--port", "0"]
    server = servers.enter_context(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
    servers.callback(server.kill)
    return next(m[0] for row in server.stderr if (m := re.search(r"127[.\d]+:\d+", row)))
