"""Does to the working folder all that scripts do to files, and prints what it then sees."""

import glob
import gzip
import json
import logging
import multiprocessing
import os
import pickle
import shutil
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path


def show(label, action):
    try:
        print(label, action())
    except OSError as error:
        print(label, type(error).__name__)


def tree():
    return {str(path): path.is_file() and path.stat().st_size for path in sorted(Path().rglob("*"))}


def plain():
    Path("notes.txt").write_text("new")
    with open("log.txt", "a") as file:
        print(file.name, file=file)
    with open("data/a.txt", "r+") as file:
        file.write("A")
    with open("latest/model.txt", "w") as file:  # Through a link to a folder.
        file.write("through")
    with open("shortcut", "a") as file:  # Through a link to a file.
        file.write("linked")
    Path("/proc/self/cwd/doomed.txt").write_text("around")
    print(pickle.loads(pickle.dumps([open, os.remove])) == [open, os.remove])
    os.truncate("data/b.txt", 1)
    os.chmod("data/b.txt", 0o600)
    os.close(os.open("raw.bin", os.O_WRONLY | os.O_CREAT))
    show("exclusive", lambda: open("log.txt", "x"))  # noqa: SIM115
    show("no parent", lambda: open("missing/file", "w"))  # noqa: SIM115
    show("a folder", lambda: open("data", "w"))  # noqa: SIM115
    show(
        "texts",
        lambda: [Path(name).read_text() for name in ("log.txt", "data/a.txt", "old/model.txt", "target.txt")],
    )

    os.makedirs("out/deep/er", exist_ok=True)
    show("twice", lambda: os.mkdir("data"))
    Path("out/deep/draft").write_text("draft")
    os.replace("out/deep/draft", "best.txt")
    os.rename("data/c.txt", "out/c.txt")
    show("moved", lambda: (os.path.exists("data/c.txt"), Path("best.txt").read_text()))
    shutil.copy2("data/a.txt", "copy.txt")
    shutil.copytree("data", "out/data")
    shutil.move("old", "older")
    show("not empty", lambda: os.rmdir("data"))
    shutil.rmtree("junk")
    show("gone", lambda: os.listdir("junk"))
    os.mkdir("junk")
    show("made again", lambda: os.listdir("junk"))
    os.remove("latest")
    os.symlink("out", "latest")
    os.link("kept.txt", "hard.txt")
    Path("hard.txt").write_text("hard")
    os.remove("doomed.txt")
    show("removed", lambda: Path("doomed.txt").read_text())
    show("glob", lambda: sorted(glob.glob("latest/**/*.txt", recursive=True)))
    show("walk", lambda: sorted((top, sorted(names)) for top, _, names in os.walk(".")))

    logging.basicConfig(filename="train.log", format="%(message)s")
    logging.warning("logged")
    with gzip.open("packed.gz", "wt") as file:
        json.dump([1], file)
    with zipfile.ZipFile("packed.zip", "w") as archive:
        archive.write("notes.txt")
    shutil.unpack_archive("packed.zip", "unzipped")
    with tarfile.open("packed.tar", "w") as archive:
        archive.add("data")
    with sqlite3.connect("study.db") as database:
        database.execute("create table if not exists runs (name)")
        database.execute("insert into runs values ('x')")
        print("rows", database.execute("select count(*) from runs").fetchone())
    with tempfile.TemporaryDirectory() as folder, tempfile.NamedTemporaryFile(dir=".") as file:
        Path(folder, "made").write_text("made")
        shutil.move(f"{folder}/made", "from_temp.txt")
    child = multiprocessing.get_context("fork").Process(target=Path("forked.txt").write_text, args=["fork"])
    child.start()
    child.join()
    subprocess.run([sys.executable, "-c", "open('notes.txt', 'a').write('child')"], check=True)
    os.chdir("out/deep")
    Path("../../inside.txt").write_text(os.path.basename(os.getcwd()))
    show("relative", lambda: sorted(os.listdir("..")))
    os.chdir("../..")
    show(
        "texts",
        lambda: [Path(name).read_text() for name in ("notes.txt", "forked.txt", "inside.txt", "kept.txt")],
    )
    show("tree", tree)


def libraries():
    import numpy as np
    import pandas
    import torch
    from safetensors.torch import load_file, save_file
    from tokenizers import Tokenizer, models
    from torch.utils.tensorboard import SummaryWriter

    os.mkdir("out")
    for name in ("notes.txt", "out/new.pt"):
        torch.save(torch.ones(2), name)
        print(torch.load(name), torch.load(Path(name), mmap=True))
    save_file({"x": torch.ones(1)}, "log.txt")
    print(load_file("log.txt"))
    torch.jit.script(torch.nn.ReLU()).save("best.txt")
    torch.jit.save(torch.jit.trace(torch.nn.ReLU(), torch.ones(1)), "kept.txt")
    torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("doomed.txt")
    print([torch.jit.load(name)(torch.ones(1)) for name in ("best.txt", "kept.txt", "doomed.txt")])
    torch.jit.trace(torch.relu, torch.ones(1)).save("data/a.txt")
    torch.export.save(torch.export.export(torch.nn.ReLU(), (torch.ones(1),)), "out/program.pt2")
    pandas.DataFrame({"a": [1]}).to_parquet("data/b.txt")
    print(
        torch.export.load("out/program.pt2").module()(torch.ones(1)), pandas.read_parquet("data/b.txt").shape
    )
    np.save("out/array", np.ones(2))
    np.ones(2).tofile("target.txt")
    print(np.load("out/array.npy"), np.fromfile("target.txt"))
    Tokenizer(models.BPE()).save("out/tokenizer.json")
    print(Tokenizer.from_file("out/tokenizer.json").get_vocab_size())
    with SummaryWriter("data") as writer:
        writer.add_scalar("loss", 1)
    print(sorted(os.listdir("out")), len(os.listdir("data")))


def arrays_and_images():
    os.environ["OPENCV_LOG_LEVEL"] = "OFF"
    import cv2
    import h5py
    import numpy as np

    os.mkdir("out")
    for name, mode in [
        ("notes.txt", "w"),
        ("out/new.h5", "x"),
        ("old/saved.h5", "a"),
        ("old/saved.h5", "r+"),
    ]:
        with h5py.File(name, mode=mode) as file:
            file[mode] = np.ones(2)
        with h5py.File(Path(name)) as file:
            print(list(file))
    image = np.zeros((16, 16, 3), "uint8")
    print([cv2.imwrite(name, image) for name in ("sample.png", "out/sample.png", "missing/sample.png")])
    print(cv2.imread("out/sample.png").shape, cv2.imread(""))
    video = cv2.VideoWriter("clip.avi", cv2.VideoWriter.fourcc(*"MJPG"), 5, (16, 16))
    video.write(image)
    video.release()
    print(os.path.getsize("clip.avi") > 0)


def trackers():
    import mlflow
    import wandb

    run = wandb.init(project="trial", mode="offline")
    run.log({"loss": 1})
    run.finish()
    mlflow.set_tracking_uri("sqlite:///runs.db")
    mlflow.set_experiment("mine")
    with mlflow.start_run():
        mlflow.log_metric("loss", 1)
        mlflow.log_artifact("notes.txt")
        print("tracked", run.disabled, mlflow.get_artifact_uri().startswith(os.getcwd()))


globals()[sys.argv[1]]()
