"""What loading finds out about a pipeline, besides errors."""

from lodserve_proto.errors import InvalidArgumentError

# Format 2 differs from format 1 only in that a broken rule is an error, not a warning.
STRICT_FORMAT = 2


class Findings:
    """`check`, the log and `status` show the warnings. Only `check` shows the notes."""

    def __init__(self, file_format: int) -> None:
        self.warnings: list[str] = []
        self.notes: list[str] = []
        self._is_strict = file_format >= STRICT_FORMAT

    def broken_rule(self, problem: str) -> None:
        """For a fault that a folder of format 1 may have, and must still load with."""
        if self._is_strict:
            raise InvalidArgumentError(problem)
        self.warn(problem)

    def warn(self, problem: str) -> None:
        """For what is probably a mistake, in any format."""
        if problem not in self.warnings:
            self.warnings.append(problem)

    def note(self, fact: str) -> None:
        """For a guess that the dry run has settled, such as that a model's batch is never split."""
        if fact not in self.notes:
            self.notes.append(fact)
