"""How a module of an initialized model enters its region when it is called.

Eager runs, compiled runs and export each carry the decision out in their own way.
"""

import enum

from mezzo._compat import marks


class Entry(enum.Enum):
    MODEL = enum.auto()  # It is the outermost call: enter the model's region and cast the outputs.
    FOLLOWING = enum.auto()  # Enter a region that only lets 16-bit weights meet fp32 inputs.
    SCOPE = enum.auto()  # Stay in the region, under this module's path.
    NOTHING = enum.auto()  # `native.call_module` finds this case without Python.


@marks.starts_no_graph
def plan_entry(*, inside_model: bool, lacks_casts: bool, has_scopes: bool) -> Entry:
    """`lacks_casts` says that the module has 16-bit weights, and that autocast is turned off."""
    if not inside_model:
        return Entry.MODEL
    if lacks_casts:
        return Entry.FOLLOWING
    return Entry.SCOPE if has_scopes else Entry.NOTHING
