"""A user who is logged in to a host, with a real `systemd --user` and a real logind.

They run in namespaces and a control group of their own. The home folder, the users, the system's bus and the record of
who lingers exist only there, so nothing of this machine's is changed.
"""

import subprocess
import tempfile
from pathlib import Path

from harness import until
from harness.network import Host

USERS = {"root": 0, "ann": 4321}
BUS_CONFIG = """<busconfig>
  <type>system</type>
  <listen>unix:path=/run/dbus/system_bus_socket</listen>
  <policy context="default">
    <allow user="*"/><allow own="*"/><allow send_destination="*"/><allow receive_sender="*"/>
  </policy>
</busconfig>"""
# This is process 1. It starts the user's systemd again whenever that exits, as a restart of the machine would.
INIT = """
set -e
exec 3<"$PROGRAM"
mount -t tmpfs -o mode=755 none /run
mount -t tmpfs -o mode=755 none /var/lib/systemd
mount -t tmpfs -o mode=755 none /usr/local/bin
mount -t cgroup2 none /sys/fs/cgroup
[ ! -e /dev/tty0 ] || mount --bind /dev/null /dev/tty0
mkdir -p /run/bin /run/dbus /run/systemd/system /sys/fs/cgroup/user "$XDG_RUNTIME_DIR" "$HOME"
cp --preserve=timestamps /dev/fd/3 /run/bin/bmahs-mcp
chmod 755 /run/bin/bmahs-mcp
exec 3<&-
echo "$USER:x:$ID:$ID::$HOME:/bin/sh" >/run/passwd
[ "$ID" = 0 ] || echo "root:x:0:0::/run:/bin/sh" >>/run/passwd
mount --bind /run/passwd /etc/passwd
chown -R "$ID" /sys/fs/cgroup/user "$XDG_RUNTIME_DIR" "$HOME"
chmod 700 "$XDG_RUNTIME_DIR"
echo "$BUS_CONFIG" >/run/dbus/config
dbus-daemon --config-file /run/dbus/config --fork
/usr/lib/systemd/systemd-logind &
until loginctl list-users >/dev/null 2>&1; do sleep 0.05; done
echo ready
while true; do
    (
        echo 0 >/sys/fs/cgroup/user/cgroup.procs
        exec setpriv --reuid "$ID" --regid "$ID" --clear-groups /usr/lib/systemd/systemd --user
    )
done
"""


class Login:
    """`bmahs-mcp` is on the user's PATH, and `settings` are variables of the user's shell."""

    def __init__(self, host: Host, binary: Path, user: str, home: str = "/run/home", **settings: str) -> None:
        self.host = host
        self._id = str(USERS[user])
        session = {
            "USER": user,
            "HOME": home,
            "PATH": "/run/bin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "XDG_RUNTIME_DIR": f"/run/user/{self._id}",
        }
        self._shell = session | settings
        group = _new_control_group()
        host.cleanup.callback(_remove_control_group, group)
        variables = session | {"PROGRAM": str(binary), "ID": self._id, "BUS_CONFIG": BUS_CONFIG}
        join_group = ["sh", "-c", 'echo 0 >"$0/cgroup.procs" && exec "$@"', str(group)]
        unshare = ["unshare", "--mount", "--pid", "--ipc", "--cgroup", "--fork", "--kill-child", "--mount-proc"]
        outer = host.start(*join_group, *unshare, *_only(variables), "sh", "-c", INIT)
        assert outer.stdout
        assert outer.stdout.readline() == b"ready\n"
        init = Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().strip()
        self._enter = ["nsenter", "--target", init, "--mount", "--pid"]
        self.home = Path(f"/proc/{init}/root{home}")
        self._await_systemd()

    def command(self, *words: str, **variables: str) -> list[str]:
        """The command by which the host runs a program as the user."""
        become = ["setpriv", "--reuid", self._id, "--regid", self._id, "--clear-groups"]
        return [*self._enter, *become, *_only(self._shell | variables), *words]

    def run(self, script: str, **variables: str) -> subprocess.CompletedProcess[str]:
        """Runs shell commands as the user, in the home folder."""
        return self.host.run(*self.command("sh", "-ec", f"cd\n{script}", **variables))

    def ok(self, script: str, **variables: str) -> str:
        done = self.run(script, **variables)
        assert done.returncode == 0, done
        return done.stdout

    def sudo(self, script: str) -> None:
        done = self.host.run(*self._enter, "sh", "-ec", script)
        assert done.returncode == 0, done

    def restart_systemd(self) -> None:
        def started() -> str:
            return self.run("systemctl --user show --value -p UserspaceTimestampMonotonic").stdout

        before = started()
        self.run("systemctl --user exit")
        until(lambda: started() not in ("", before), "a new systemd")
        self._await_systemd()

    def _await_systemd(self) -> None:
        until(lambda: self.run("systemctl --user is-active default.target").returncode == 0, "the user's systemd")


def _only(variables: dict[str, str]) -> list[str]:
    return ["env", "--ignore-environment", *(f"{name}={value}" for name, value in variables.items())]


def _new_control_group() -> Path:
    """Makes an empty group of version 2 below our own."""
    mounts = [line.split() for line in Path("/proc/self/mounts").read_text().splitlines()]
    root = next(fields[1] for fields in mounts if fields[2] == "cgroup2")
    own = next(line[3:] for line in Path("/proc/self/cgroup").read_text().splitlines() if line.startswith("0::"))
    group = Path(tempfile.mkdtemp(prefix="bmahs-test-", dir=root + own))
    group.chmod(0o755)
    return group


def _remove_control_group(group: Path) -> None:
    until(lambda: "populated 0" in (group / "cgroup.events").read_text(), "the login's processes to end")
    for folder in [*sorted((path for path in group.rglob("*") if path.is_dir()), reverse=True), group]:
        folder.rmdir()
