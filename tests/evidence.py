"""Reads inferences' evidence and garbage collections back, as every view gets them."""

from collections import defaultdict
from types import SimpleNamespace

from profiling_daemon.analysis.model import NONE, Executions, Kind, is_collection
from profiling_daemon.analysis.reading import read_file


def evidence_in(path):
    """Each network's inferences by its name, and the collections. All are in the order of their starts.

    An inference has `start`, `duration`, `thread`, and the dict `evidence`, which lacks what is not known.
    """
    inferences = defaultdict(list)
    collections = []
    for batch in read_file(path):
        if not isinstance(batch, Executions):
            continue
        for subject, part in batch.groups():
            columns = batch.evidence_in(part)
            for row, index in enumerate(range(part.start, part.stop)):
                known = {name.value: int(column[row]) for name, column in columns.items() if column[row] != NONE}
                found = SimpleNamespace(
                    start=batch.start[index], duration=batch.duration[index], thread=batch.thread[index], evidence=known
                )
                if subject.kind is Kind.INFERENCE:
                    inferences[subject.name].append(found)
                elif is_collection(subject):
                    found.attributes = _attributes(batch, index)
                    collections.append(found)
                else:
                    assert not known
    for executions in (*inferences.values(), collections):
        executions.sort(key=lambda execution: execution.start)
    return dict(inferences), collections


def _attributes(batch, index):
    columns = (column for column in batch.attributes if index in column.index)
    return {column.attribute.name: column.values[list(column.index).index(index)] for column in columns}
