"""Two hosts on this machine: network namespaces with their own names, joined by a cable."""

import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager

from tests.launch.processes import environment

ADDRESSES = {"alpha": "192.168.77.1", "beta": "192.168.77.2"}
PATH = os.pathsep.join([os.environ["PATH"], "/usr/sbin", "/sbin"])  # for `ip`
_ENTER = ("nsenter", "--user", "--preserve-credentials", "--target")


class Host:
    def __init__(self, name, pid):
        self.name, self.pid = name, pid
        self._inside = [*_ENTER, str(pid), "--net", "--uts", "--mount"]

    def shell(self, script, *arguments):
        command = [*self._inside, "sh", "-ec", script, "sh", *map(str, arguments)]
        subprocess.run(command, check=True, env={"PATH": PATH})

    @contextmanager
    def torchrun(self, arguments, folder, **variables):
        """The agent heads a tree of processes of its own, which all die when it is killed."""
        tree = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", f"--wd={folder}"]
        python = [sys.executable, "-m", "torch.distributed.run"]
        with (
            (folder / f"{self.name}.log").open("w") as log,
            subprocess.Popen(
                [*self._inside, *tree, *python, *arguments.split()],
                env=environment(OMP_NUM_THREADS="1", **variables),
                stdout=log,
                stderr=log,
            ) as agent,
        ):
            try:
                yield agent
            finally:
                agent.kill()


@contextmanager
def two_hosts(folder):
    """As on Debian, each finds its own name at 127.0.1.1."""
    with ExitStack() as stack:
        hosts = []
        for name in ADDRESSES:
            root = [*_ENTER, str(hosts[0].pid), "unshare"] if hosts else ["unshare", "-r"]
            holder = subprocess.Popen(  # it keeps the namespaces until its stdin is closed
                [*root, "--net", "--uts", "--mount", "sh", "-c", "echo; cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
            )
            stack.enter_context(holder).stdout.readline()
            hosts.append(Host(name, holder.pid))
        hosts[0].shell("ip link add eth0 type veth peer name eth0 netns $1", hosts[1].pid)
        for host in hosts:
            known = {"localhost": "127.0.0.1", **ADDRESSES, host.name: "127.0.1.1"}
            names = folder / f"{host.name}.hosts"
            names.write_text("".join(f"{address} {name}\n" for name, address in known.items()))
            host.shell('hostname $1; mount --bind "$2" /etc/hosts', host.name, names)
            host.shell("ip address add $1/24 dev eth0", ADDRESSES[host.name])
            host.shell("ip link set lo up; ip link set eth0 up")
        yield hosts
