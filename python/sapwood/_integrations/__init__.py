"""The adapters that ship with sapwood, for other people's libraries.

`connect` is the one place where they are put to work, through the same door as a user's own. None
of them imports its library: each lies idle until the user has.
"""

from sapwood._integrations import autofit, records
from sapwood._rules.adapters import register_adapter


def connect() -> None:
    register_adapter(autofit.AutofitAdapter())
    register_adapter(autofit.AutoarrayAdapter())
    register_adapter(records.PydanticAdapter())
    register_adapter(records.AttrsAdapter())
