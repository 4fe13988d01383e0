"""Stands in for launchctl, and runs a job as launchd.plist(5) describes, but only once.

As on a Mac, `bootout` returns before the job has ended, and `bootstrap` fails with status 5 for a
job that is still loaded or is disabled. Its state is in the folder ~/launchd.
"""

import os
import plistlib
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil

STATE = Path.home() / "launchd"
DOMAIN = f"gui/{os.getuid()}"


def fail(status, message):
    print(message, file=sys.stderr)
    sys.exit(status)


def process(label):
    with suppress(OSError, psutil.NoSuchProcess):
        found = psutil.Process(int((STATE / f"{label}.pid").read_text()))
        return found if found.status() != psutil.STATUS_ZOMBIE else None


def is_loaded(label):
    return (STATE / f"{label}.loaded").exists() or process(label)


def bootstrap(domain, file):
    job = plistlib.loads(Path(file).read_bytes())
    label, is_writable = job["Label"], Path(file).stat().st_mode & 0o022
    if (
        domain != DOMAIN
        or is_loaded(label)
        or is_writable
        or (STATE / f"{label}.disabled").exists()
    ):
        fail(5, "Bootstrap failed: 5: Input/output error\nTry re-running the command as root.")
    assert Path(file).name == f"{label}.plist" and Path(job["ProgramArguments"][0]).is_absolute()
    env = {"HOME": str(Path.home()), "PATH": "/usr/bin:/bin:/usr/sbin:/sbin"}
    env |= {"PYTHONPATH": str(Path(__file__).parents[2])} | job["EnvironmentVariables"]
    (STATE / f"{label}.loaded").touch()
    if job.get("RunAtLoad") or job.get("KeepAlive"):
        with (
            Path(job["StandardOutPath"]).open("a") as out,
            Path(job["StandardErrorPath"]).open("a") as err,
        ):
            folder = job.get("WorkingDirectory", "/")
            started = subprocess.Popen(
                job["ProgramArguments"], env=env, cwd=folder, stdout=out, stderr=err
            )
        (STATE / f"{label}.pid").write_text(str(started.pid))


def main(verb, target, *paths):
    domain, _, label = target.rpartition("/")
    if (STATE / "no_login").exists():
        fail(112, "Could not find domain for user gui")
    elif verb == "bootstrap":
        bootstrap(target, *paths)
    elif domain != DOMAIN or paths or verb not in ("enable", "print", "bootout"):
        fail(64, "Usage: launchctl <subcommand> ...")
    elif verb == "enable":
        (STATE / f"{label}.disabled").unlink(missing_ok=True)
    elif not is_loaded(label):
        fail(113, "Could not find service")
    elif verb == "bootout":
        (STATE / f"{label}.loaded").unlink(missing_ok=True)
        if running := process(label):
            running.terminate()


if __name__ == "__main__":
    main(*sys.argv[1:])
