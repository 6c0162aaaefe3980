"""A throw-away Slurm cluster with slurmdbd and MariaDB, in the same private network."""

import shutil
import subprocess
from pathlib import Path

import pytest

from rverify import SlurmCluster

SETTINGS = {
    "AccountingStorageType": "accounting_storage/slurmdbd",
    "AccountingStorageHost": "127.0.0.1",
    "AccountingStorageTRES": "gres/gpu,gres/gpu:t4,gres/gpu:a100,gres/shard",
    "SelectTypeParameters": "CR_Core_Memory",
    "DefMemPerCPU": "10",
}


class AccountedCluster(SlurmCluster):
    _PROGRAMS = (*SlurmCluster._PROGRAMS, "slurmdbd", "mariadbd")

    def lacks_rsmi(self):
        """Return whether slurmd, under AutoDetect=rsmi, has said that it was built without AMD's library."""
        return "rsmi isn't enabled during the build" in self.log()

    def _write_config(self):
        self._settings = {**SETTINGS, **self._settings, "AccountingStoragePass": f"{self.folder}/munge.socket"}
        super()._write_config()
        settings = f"""AuthInfo=socket={self.folder}/munge.socket DbdHost=localhost DbdAddr=127.0.0.1 SlurmUser=root
            PidFile={self.folder}/dbd.pid StorageType=accounting_storage/mysql StorageHost=127.0.0.1 StorageUser=root"""
        (self.folder / "slurmdbd.conf").write_text("\n".join(settings.split()) + "\n")
        (self.folder / "slurmdbd.conf").chmod(0o600)

    def _script(self):
        database = '--no-defaults --user=root --datadir="$PWD/db"'
        start = f"""mariadb-install-db {database} >/dev/null
            mariadbd {database} --socket="$PWD/db.socket" --bind-address=127.0.0.1 --skip-grant-tables </dev/null 3>&- &
            until [ -S db.socket ]; do sleep 0.05; done
            slurmdbd -D </dev/null 3>&- &
            until sacctmgr -n list cluster; do sleep 0.1; done
            slurmctld -D"""
        return super()._script().replace("slurmctld -D", start)


def cluster_that_records_gpu_use(folder, monkeypatch, dump, gres, gpu_count):
    """Return a cluster whose slurmd reads the use of GPUs from a stand-in for AMD's library, or skip the test."""
    if missing := AccountedCluster.missing() or (not shutil.which("cc") and "there is no C compiler"):
        pytest.skip(f"a cluster with accounting of GPUs cannot start here: {missing}")
    source = Path(__file__).parent / "slurm/stand_in_rsmi.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", folder / "librocm_smi64.so", source], check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))
    settings = {
        "JobAcctGatherType": "jobacct_gather/linux",
        "JobAcctGatherFrequency": "task=1",
        "GresTypes": "gpu,shard",
    }
    return AccountedCluster(dump, gres=gres, node={"Gres": f"gpu:{gpu_count}"}, settings=settings)
