"""The errors that hfaccel raises."""


class Unsupported(NotImplementedError):
    """hfaccel cannot give stock's result. Raised only before a call's work starts."""


class BadSplit(ValueError):
    """The way that the model or a call is split over ranks cannot work, on stock either."""
