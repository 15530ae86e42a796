"""Random work on a few names that keep changing between files, folders and links. It prints all that it sees.

Each folder in the current one gets its own work, for which its name is the seed.
"""

import os
import random
import shutil
from pathlib import Path

TOPS = ["latest", "old", "junk"]
PATHS = [top + rest for top in TOPS for rest in ("", "", "", "/deep", "/deep/x.txt", "/model.txt")]


def clear(path, _):
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    else:
        os.remove(path)


def become_a_folder(path, other):
    clear(path, other)
    os.mkdir(path)


def become_a_link(path, other):
    clear(path, other)
    os.symlink(os.path.abspath(other), path)


def swap_in_a_link(path, other):
    Path("new").unlink(missing_ok=True)
    os.symlink(other, "new")
    os.replace("new", path)


def append(path, other):
    with open(path, "a") as file:
        file.write(other)


def look(path, _):
    return sorted(os.listdir(path)) if os.path.isdir(path) else Path(path).read_text()


def make_folders(path, _):
    os.makedirs(path)


WORK = [clear, become_a_folder, become_a_link, swap_in_a_link, append, look, look, make_folders, os.rename]


def outcome(work, path, other):
    try:
        return work(path, other)
    except OSError:
        return "failed"


for folder in sorted(os.listdir()):
    os.chdir(folder)
    draw = random.Random(folder)
    for _ in range(25):
        work, path, other = draw.choice(WORK), draw.choice(PATHS), draw.choice(PATHS)
        print(folder, work.__name__, path, other, outcome(work, path, other))
    print(folder, [outcome(look, path, None) for path in dict.fromkeys(PATHS)])
    os.chdir("..")
