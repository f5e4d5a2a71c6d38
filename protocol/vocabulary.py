"""What our own producers say with PIPE's five timeline records, beyond what Arm NN says.

Any PIPE reader can skip all of it. `docs/protocol.md` has a producer's rules.
"""

from enum import StrEnum

from protocol.timeline import STATIC, Entity

# The first record of every packet that declares a label, an event class, a network or a layer. A host keeps such
# packets for clients that join late, and need not look inside any other.
DECLARATIONS = Entity(STATIC | 1)

# The GUID of every label that is an attribute's text. Such a label stands directly before the data link whose tail is
# this GUID, in the same packet. It declares nothing, and is never remembered.
TEXT_VALUE = STATIC | 2

# The attribute of a label link from a layer to its type, such as `Conv2d`.
LAYER_TYPE = "layerType"


class AttributeKind(StrEnum):
    """An attribute is a data link from an execution. The link's own attribute is the label `KIND:NAME`."""

    NUMBER = "number"  # the tail is a signed 64-bit whole number
    TIME = "time"  # the tail is nanoseconds
    TEXT = "text"  # the tail is `TEXT_VALUE`
