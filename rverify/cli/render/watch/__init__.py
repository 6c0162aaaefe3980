"""Draw `rverify status --watch`: a live view that fills the terminal, and never needs more than it has.

    screen     take over the terminal, read keys, and redraw
    frame      share the screen's lines among the tables
    tables     choose what each table says about GPUs, nodes and jobs
    columns    fit one table to the screen's width, with one line for each row

Start with `frame`, whose docstring has a picture.
"""
