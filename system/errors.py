"""The error for faults that the user can mend."""


class UserError(ValueError):
    """Bad input or a bad set-up. The message names the cause and the fix, and is shown without a traceback."""
