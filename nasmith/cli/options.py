"""The arguments and options that several commands share."""

from typing import Annotated

from typer import Argument, Option

JobId = Annotated[str, Argument(metavar="JOB", help="The job's id.")]
Source = Annotated[str, Argument(metavar="DATA_OR_JOB_FILE", help="A dataset's path or name, or a job file.")]
Json = Annotated[bool, Option("--json", help="Print one JSON value; progress goes to standard error.")]
Task = Annotated[str | None, Option(help="The task, if the job has several. Default: the first.")]
Space = Annotated[str | None, Option(help="The search space. Default: selected from the data.")]
MaxParams = Annotated[str | None, Option(help="The maximum number of parameters, such as 1M.")]
Seed = Annotated[int | None, Option(help="The random seed.")]
Name = Annotated[str | None, Option(help="The job's name.")]
Assignments = Annotated[list[str] | None, Option("--set", help="Any job setting, such as proxy.epochs=3.")]
Compare = Annotated[bool, Option("--compare", help="Train every baseline fully, outside --time.")]
Detach = Annotated[bool, Option("--detach", help="Submit to the running service and return.")]
