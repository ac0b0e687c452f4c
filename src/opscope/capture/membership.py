"""Whether this process is one rank of a job, going by what its launcher put in the environment."""

import json
from collections.abc import Mapping
from typing import NamedTuple

# A rank and the size of its job, from torchrun and its like, Open MPI, MPICH and srun. The first pair decides.
_VARIABLES = [
    ("RANK", "WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
]
_TASK_TYPES = ("chief", "master", "worker", "ps", "evaluator")


class Membership(NamedTuple):
    rank: int
    world_size: int
    job: str  # the same for all its ranks


def member_of(rank: int, world_size: int, environment: Mapping[str, str]) -> Membership:
    """Two jobs that run on a host at once meet at different ports."""
    return Membership(rank, world_size, f"{world_size} ranks at port {environment.get('MASTER_PORT')}")


def membership(environment: Mapping[str, str]) -> Membership | None:
    pairs = [(environment.get(rank, ""), environment.get(size, "")) for rank, size in _VARIABLES]
    if environment.get("NODE_RANK", "0") == "0":  # Lightning gives the ranks that it starts only a local number
        pairs.insert(1, (environment.get("LOCAL_RANK", ""), environment.get("WORLD_SIZE", "")))
    numbered = ((int(rank), int(size)) for rank, size in pairs if rank.isdecimal() and size.isdecimal())
    found = _task_in(environment.get("TF_CONFIG", "")) or next(numbered, None)
    return member_of(*found, environment) if found and found[1] > 1 else None


def without_membership(environment: Mapping[str, str]) -> dict[str, str]:
    names = {"TF_CONFIG", *(size for _, size in _VARIABLES)}
    return {name: value for name, value in environment.items() if name not in names}


def _task_in(tf_config: str) -> tuple[int, int] | None:
    try:
        config = json.loads(tf_config)
        tasks = [(kind, at) for kind in _TASK_TYPES for at in range(len(config["cluster"].get(kind, ())))]
        own = config["task"]["type"], int(config["task"]["index"])
    except (ValueError, KeyError, TypeError, AttributeError):
        return None  # TensorFlow will say what is wrong with it, if the program needs it
    if own not in tasks:  # an evaluator need not be listed
        tasks.append(own)
    return tasks.index(own), len(tasks)
