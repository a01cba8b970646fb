"""The errors that commands show without a traceback."""


class UserError(Exception):
    """Something that the user can put right. The message names the cause and the way out."""


class CheckFailed(Exception):
    """The masked model does not compute what the stock one does. The message is the report."""


def first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
