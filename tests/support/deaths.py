"""Leaves behind what a process would, if it died in a marked launch."""

import contextlib


class Death(BaseException):
    pass


@contextlib.contextmanager
def dying_in(folder):
    """Gives a function that ends the block. The markers that were in `folder` at that moment are put back."""
    left = {}

    def die(*_):
        left.update({path: path.read_bytes() for path in folder.iterdir()})
        raise Death

    with contextlib.suppress(Death):
        yield die
    for path, data in left.items():
        path.write_bytes(data)
