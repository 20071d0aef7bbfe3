"""The errors that the command line reports in one line, without a traceback."""


class InputError(ValueError):
    """The user's data, model or options cannot be used. The message names the cause and the fix."""


class DivergedError(RuntimeError):
    """Training stopped because its loss was no longer finite. `model` has the best weights from before that."""

    def __init__(self, message: str, model: object = None) -> None:
        super().__init__(message)
        self.model = model
