"""What ompplace raises and warns with."""


class Error(ValueError):
    """Bad input or an impossible request. The message names the value and the way out."""


class TopologyError(Error):
    """A folder or archive does not describe a machine."""


class PlanError(Error):
    """The options are wrong, or cannot be met on this machine."""


class PreloadError(Error):
    """The runtime that was asked for is missing, or unsafe for the program."""


class PlacementWarning(RuntimeWarning):
    """Something that was asked for could not be done; the rest was."""


def warn(message: str, depth: int = 1) -> None:
    """The warning names the caller of the function that is `depth` frames up."""
    import warnings

    warnings.warn(message, PlacementWarning, stacklevel=depth + 2)
