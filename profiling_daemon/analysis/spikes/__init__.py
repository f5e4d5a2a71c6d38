"""Chooses the stretches of a live stream that `record --slower-than` saves. Nothing here does I/O.

watch.py        finds the *spikes* in a stream: the inferences that are slower than a threshold
episodes.py     decides which spikes share a capture, when that ends, and which get none
allowance.py    limits how often something may happen
"""
