"""The errors that Whale raises on purpose. Each names its cause and a way out."""


class WhaleError(Exception):
    """A run or a check failed."""

    exit_status = 1


class InputError(WhaleError, ValueError):
    """The model, data, cluster, strategy or plan cannot be used as given."""

    exit_status = 2


class UserCodeError(InputError):
    """The user's own code raised; `__cause__` holds its exception and traceback."""


class NoFitError(WhaleError):
    """No plan fits in the devices' memory."""

    exit_status = 3

    def __init__(self, message: str, shortfall_bytes: int = 0) -> None:
        super().__init__(message)
        self.shortfall_bytes = shortfall_bytes
