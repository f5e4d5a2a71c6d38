"""The words and reserved GUIDs with which a timeline's records describe networks and executions.

Any PIPE reader can skip what our own producers add to Arm NN's. `docs/protocol.md` has a
producer's rules.
"""

from enum import StrEnum

from protocol.timeline import STATIC, Entity


class Word(StrEnum):
    """A label with a fixed meaning. Each producer gives it a GUID of its own choice."""

    # Attributes of label links.
    NAME = "name"
    TYPE = "type"
    BACKEND = "backendId"
    PROCESS = "processId"
    # Attributes of retention links.
    CHILD = "child"
    EXECUTION_OF = "execution_of"
    CONNECTION = "connection"
    # Types of entities.
    NETWORK = "network"
    LAYER = "layer"
    WORKLOAD = "workload"
    INFERENCE = "inference"
    WORKLOAD_EXECUTION = "workload_execution"
    # Names of event classes.
    START_OF_LIFE = "start_of_life"
    END_OF_LIFE = "end_of_life"
    # Our own, which Arm NN does not use.
    NESTED = "nested"  # a retention link from a layer's execution to one inside it
    DROPPED_SPANS = "dropped_spans"  # a data link whose tail counts executions that were not sent
    LAYER_TYPE = "layerType"  # a label link from a layer to its type, such as `Conv2d`


VOCABULARY = tuple(word.value for word in Word)

# The mark: the first record of every packet that declares a label, an event class, a network or a
# layer. A host keeps such packets for clients that join late, and need not look inside any other.
DECLARATIONS = Entity(STATIC | 1)

# The GUID of every label that is an attribute's text. Such a label stands directly before the data
# link whose tail is this GUID, in the same packet. It declares nothing, and is never remembered.
TEXT_VALUE = STATIC | 2

LAYER_TYPE = Word.LAYER_TYPE.value

# Starts the attribute of a data link whose tail is a backend's measurement, in nanoseconds.
MEASUREMENT_PREFIX = "measurement:"
# A measurement whose name ends so is a moment, not a duration.
CLOCK_READINGS = (" (start)", " (stop)")


class AttributeKind(StrEnum):
    """What an execution's attribute holds. It is a data link, named by the label `KIND:NAME`."""

    NUMBER = "number"  # the tail is a signed 64-bit whole number
    TIME = "time"  # the tail is nanoseconds
    TEXT = "text"  # the tail is `TEXT_VALUE`


# Starts the attribute of a data link that holds one piece of an inference's `Evidence`.
EVIDENCE_PREFIX = "evidence:"


class Evidence(StrEnum):
    """What a producer saw of an inference's circumstances. One that is absent is not known.

    The first eight are of its thread, from a reading before its start to one after its end.
    """

    CPU = "cpu_ns"
    SYSTEM = "system_ns"  # the part of CPU in the kernel, which most kernels only sample by ticks
    CPU_WAIT = "cpu_wait_ns"  # ready to run, and waiting for a core
    MINOR_FAULTS = "minor_faults"
    MAJOR_FAULTS = "major_faults"
    VOLUNTARY_SWITCHES = "voluntary_switches"
    INVOLUNTARY_SWITCHES = "involuntary_switches"
    SLACK = "slack_ns"  # how much longer than the inference the time between the readings was
    SHARED = "shared_thread"  # 1 if other tasks may have run in the thread meanwhile, or else 0
    HELD = "held_ns"  # with SHARED: the part of the inference in which no other task can have run
    GC = "gc_ns"  # the part of the inference in which any thread was collecting garbage
    OWN_GC = "own_gc_ns"  # the part of GC in which its own thread was
    PROFILER = "profiler_ns"  # the part in which the producer did heavy work of its own, if any

    @property
    def is_time(self) -> bool:
        return self.endswith("_ns")


# The name of the entity whose executions are garbage collections, and their one attribute.
COLLECTION = "garbage collection"
GENERATION = "generation"
