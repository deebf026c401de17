"""mlx-vlm as the system under test. Runs in a child process and leaves every stage in a file."""

from parity_child import leaving_on_error, needing

from .job import Job


def main(job_path: str) -> None:
    with leaving_on_error():
        with needing("'mlx[cpu]' mlx-vlm==0.8.6"):
            from .run import run
        run(Job.read(job_path))
