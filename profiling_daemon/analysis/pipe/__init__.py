"""Reads PIPE timelines into the model. GUIDs, links and Arm NN's habits end here.

A capture holds tens of millions of records, so they are read in batches of a few megabytes, as
NumPy columns. Whatever a batch leaves open waits for the next, in tables of bounded size. The
results do not depend on where a batch ends.

    reader           shares a stream's packets out among its runtimes, and ends batches
    timeline         takes one runtime's batch through the steps below, and reports losses
      records        bytes -> columns of records
      declarations   labels, networks and layers
      missing_guids  holes in the numbering, which are lost packets
      asynchronous   Arm NN's inferences whose times mean nothing
      executions     decides when an execution is complete, and builds the model's batch from:
        intervals    events -> starts and durations
        links        what each interval is an execution of, and what is around it
        child_time   the time that its children cover
        attributes   its numbers, times, texts and measurements
        subjects     the model's networks, layers and entities

`tables` has the containers that all of them use.
"""
