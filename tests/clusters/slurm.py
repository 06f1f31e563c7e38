"""A real Slurm cluster in network namespaces: a login node with the controller, and two nodes.

This needs Debian's slurm-wlm and munge. All of its configuration and state is in one folder.
"""

import contextlib
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from scripts.namespaces import Host, network
from tests.waiting import wait_until

_CONFIG = """
ClusterName=test
SlurmctldHost={login.name}({login.ip})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket,cred_expire=20
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
MailProg=/bin/true
# This plugin signals every descendant of a job, which is the harder case.
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
SchedulerParameters=batch_sched_delay=0,sched_interval=1
ReturnToService=2
KillWait=60
NodeName={nodes[0].name} NodeAddr={nodes[0].ip} CPUs={cpus}
NodeName={nodes[1].name} NodeAddr={nodes[1].ip} CPUs={cpus}
PartitionName=main Nodes=ALL Default=YES
PartitionName=closed Nodes=ALL State=DOWN
"""


@dataclass(frozen=True)
class Slurm:
    login: Host
    nodes: list[Host]
    config_file: Path

    def command(self, *args):
        """Return the command line that runs `args` on the login node."""
        return self.login.command("env", f"SLURM_CONF={self.config_file}", *args)

    def run(self, *args, **options):
        output = subprocess.check_output(self.command(*args), text=True, **options)
        return output.strip()

    def jobs(self):
        """Return the state of each job that is queued or holds a node, by its id."""
        return dict(line.split() for line in self.run("squeue", "-ho", "%i %T").splitlines())

    def show(self, job):
        """Return the fields of a job, even of one that has just ended."""
        words = self.run("scontrol", "show", "job", job).split()
        return dict(word.split("=", 1) for word in words if "=" in word)

    def is_idle(self):
        """Tell whether there is no job, and no process on the nodes but slurmd."""
        is_free = not self.jobs() and self.run("sinfo", "-hp", "main", "-o", "%T") == "idle"
        return is_free and all(len(node.pids()) == 1 for node in self.nodes)


@contextlib.contextmanager
def slurm_cluster(folder):
    with contextlib.ExitStack() as stack:
        login, *nodes = stack.enter_context(network(folder, "login", "node1", "node2"))
        slurm = Slurm(login, nodes, folder / "slurm.conf")
        config = _CONFIG.format(login=login, nodes=nodes, folder=folder, cpus=os.cpu_count())
        slurm.config_file.write_text(config)
        # No cgroup is used, and none is mounted here, but slurmd must be told a version.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")

        def start(host, program, *args):
            with (folder / f"{program}-{host.name}.log").open("w") as log:
                daemon = subprocess.Popen(
                    host.command(program, *args), stdout=log, stderr=log, start_new_session=True
                )
            stack.callback(daemon.wait)
            stack.callback(daemon.kill)

        (folder / "munge.key").write_bytes(os.urandom(128))
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        start(login, "munged", "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists, 30)
        start(login, "slurmctld", "-D", "-f", slurm.config_file)
        for node in nodes:
            start(node, "slurmd", "-D", "-f", slurm.config_file)
        wait_until(slurm.is_idle, 60)
        yield slurm
