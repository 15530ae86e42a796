"""Seeded random work on the files of the working folder, by a shell, by Python and by bare system calls.

random_harm.py SEED
"""

import ctypes
import mmap
import os
import random
import shutil
import sqlite3
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

NAMES = ["notes.txt", "log.txt", "best.txt", "kept.txt", "doomed.txt", "target.txt", "shortcut", "latest"]
NAMES += ["latest/model.txt", "old", "old/saved.h5", "data", "data/a.txt", "data/b.txt", "junk", "junk/deep"]
NAMES += ["junk/deep/x.txt", "new", "new/file", "data/../kept.txt"]
SHELL = """rm -rf {a}
echo x > {a}
echo x >> {a}
exec 3<> {a}; echo x >&3
exec 3< {a}; echo x > /proc/self/fd/3
exec 3< {a}; chmod 600 /dev/fd/3
mv {a} {b}
mv {a} "${{TMPDIR:-/tmp}}/taken-$$" && rm -rf "${{TMPDIR:-/tmp}}/taken-$$"
cp -r {a} {b}
cp -p {a} {b}
ln -f {a} {b} && echo x >> {b}
ln -sfn "$PWD/data" {b}
chmod u+x,go-r {a}
chown -h 1 {a}
touch -d 2001-01-01 {a}
truncate -s 1 {a}
sed -i s/user/x/ {a}
echo x | tee {a}
echo x | dd of={a} conv=notrunc
echo {a} | xargs rm -f
find {a} -delete
mkdir -p {a}/x/y
tar cf - {a} | tar xf - -C {b}
cd {a} && rm -f *
env -i PATH="$PATH" sh -c 'rm -r {a}'
setsid sh -c 'echo x > {a}'
{python} -I -c "import shutil; shutil.move('{a}', '{b}')"
""".splitlines()
libc = ctypes.CDLL(None)


def map_and_write(a, b):
    with open(a, "r+b") as file, mmap.mmap(file.fileno(), 0) as mapping:
        mapping[:1] = b"x"


def change_through_a_descriptor(a, b):
    descriptor = os.open(a, os.O_RDONLY)
    os.fchmod(descriptor, 0o700)
    os.utime(descriptor, (1, 1))
    os.close(descriptor)


def truncate_while_opening_to_read(a, b):
    libc.close(libc.open(a.encode(), os.O_RDONLY | os.O_TRUNC))


PYTHON = [
    lambda a, b: Path(a).write_text("x"),
    lambda a, b: shutil.rmtree(a),
    lambda a, b: shutil.copy2(a, b),
    lambda a, b: os.replace(a, b),
    lambda a, b: os.setxattr(a, "user.note", b"x"),
    lambda a, b: sqlite3.connect(a).execute("create table t (x)"),
    lambda a, b: libc.unlink(a.encode()),
    lambda a, b: libc.rename(a.encode(), b.encode()),
    lambda a, b: libc.truncate(a.encode(), ctypes.c_long(0)),
    lambda a, b: libc.chmod(a.encode(), 0o711),
    lambda a, b: libc.utime(a.encode(), None),
    lambda a, b: libc.setxattr(a.encode(), b"user.note", b"x", ctypes.c_size_t(1), 0),
    map_and_write,
    change_through_a_descriptor,
    truncate_while_opening_to_read,
]

draw, here = random.Random(sys.argv[1]), os.getcwd()
for _ in range(300):
    a, b = (draw.choice(["", "", f"{here}/", "/proc/self/cwd/"]) + draw.choice(NAMES) for _ in range(2))
    if isinstance(work := draw.choice(SHELL + PYTHON), str):
        subprocess.run(["sh", "-c", work.format(a=a, b=b, python=sys.executable)], capture_output=True)
    else:
        with suppress(OSError, ValueError, sqlite3.Error, RecursionError):
            work(a, b)
print("done")
