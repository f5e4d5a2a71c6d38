"""Pages that are one HTML file, and fetch nothing.

    shell.py         fills a template in, and inlines its styles and scripts
    report.py        the report's page
    comparison.py    the page of `diff` and `compare`, with its plots in comparison_plots.py
    layer_tree.py    a network's layers, as the icicle and the table take them
    slow.py          a network's slow inferences
    plots.py         the geometry of plots, with round numbers from ticks.py
    templates/       base.html is every page's frame, and parts.html has what pages share
    assets/          base.css and dom.js are for every page; the rest are one part each

Python writes every figure and sentence, so that a page agrees with the terminal. Scripts only
arrange them, and a page's summary and plots need no script.
"""

from profiling_daemon.exports.page.report import render

__all__ = ["render"]
