"""Name the folder of a run in a Slurm job so that the job finds it again when it is requeued."""

import hashlib
import json
import logging
import os
import re
from datetime import datetime
from pathlib import Path

from rlmesh.config.record import as_json
from rlmesh.config.schema import Config
from rlmesh.errors import ConfigError

logger = logging.getLogger(__name__)


def folder_in_job(config: Config) -> Path | None:
    """Return the folder for a config without `out`, or None outside a Slurm job.

    Its name has the job's id, and a digest of the config, as one job may hold several runs.
    """
    job_id = os.environ.get("SLURM_JOB_ID")
    if not job_id:
        return None
    settings = re.sub(r" at 0x[0-9a-f]+", "", json.dumps(as_json(config)))  # from objects' reprs
    settings += os.environ.get("SLURM_PROCID", "")  # each task of an srun has its own run
    ending = f"job{job_id}-{hashlib.sha256(settings.encode()).hexdigest()[:6]}"
    if os.environ.get("SLURM_RESTART_COUNT", "0") != "0":
        earlier = sorted(Path("outputs").glob(f"*-{ending}"))
        if len(earlier) > 1:
            raise ConfigError(
                f"Slurm job {job_id} was requeued, and has several runs with these settings "
                f"({', '.join(map(str, earlier))}); give each its own out"
            )
        if earlier:
            return earlier[0]
        logger.warning(
            f"Slurm job {job_id} was requeued, but outputs/ has no run of it with these settings, "
            "so a new one begins"
        )
    return Path("outputs", f"{config.name}-{datetime.now():%Y%m%d-%H%M%S}-{ending}")
