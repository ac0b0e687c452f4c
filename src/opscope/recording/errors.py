"""The error that users see as one line."""


class OpscopeError(Exception):
    """Bad usage or unreadable input. The message names the cause, and the command line exits with status 2."""
