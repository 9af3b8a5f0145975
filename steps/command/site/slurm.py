"""The subcommand that submits an experiment to Slurm."""

from collections.abc import Sequence

from executor.exits import OK, run_command
from infra import InputError

SUMMARY = "run an experiment as a Slurm job that checkpoints and requeues itself"
_USAGE = "stepstone slurm [sbatch options] -- python experiment.py [its flags]"


def slurm(argv: Sequence[str]) -> int:
    """All options belong to sbatch or to the experiment, so they are not parsed here."""

    def work(report: object) -> int:
        from infra.slurm.submit import submit

        if list(argv) in (["-h"], ["--help"]):
            print(f"usage: {_USAGE}\n\n{SUMMARY}")
            return OK
        if "--" not in argv[:-1]:
            raise InputError(f"the command to run must follow `--`, as in: {_USAGE}")
        at = list(argv).index("--")
        return submit(argv[:at], argv[at + 1 :])

    return run_command(work, {}, as_json=False)
