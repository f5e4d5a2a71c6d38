"""What can be planted in an inference, and the cause that the report should then give."""

from enum import StrEnum


class Plant(StrEnum):
    NOTHING = "nothing"
    NEIGHBOURS = "busy neighbours"
    LIMIT = "a cgroup limit"
    SLEEP = "a sleep"
    BUSY_THREAD = "a busy Python thread"
    FRESH_MEMORY = "fresh memory"
    COLLECTION = "a collection in another thread"
    LONG_INPUT = "a long input"
    EXTRA_WORK = "extra work"
    BUSY_TASK = "another task's work"
    STOP = "a stop by a signal"


CAUSES = {
    Plant.NEIGHBOURS: "cpu_wait",
    Plant.LIMIT: "throttled",
    Plant.SLEEP: "blocked",
    Plant.BUSY_THREAD: "blocked",
    Plant.FRESH_MEMORY: "page_faults",
    Plant.COLLECTION: "garbage_collection",
    Plant.LONG_INPUT: "input",
    Plant.EXTRA_WORK: "work",
}
# No evidence need show these. They tempt the report to guess, and any cause but `blocked` or `unknown` is a guess.
DECOYS = (Plant.BUSY_TASK, Plant.STOP)
