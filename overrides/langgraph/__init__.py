"""
Paid methods as tools for LangGraph and LangChain. `execute` runs one call, in these steps:

    context, request    read the graph, and find what a person asked for
    step                look in the ledger for an earlier purchase that answers it (format_1)
    approval            check the price, and ask a person if it is high
    execute             buy, wait, and tell the model

    tools, middleware   make the tools, and run a step in a hand-built graph or in an agent
    state, model        our channels, and the marks on what the model wrote
    wait, resumer       park (pause) a graph until its jobs have ended, and resume it
    _compat             every use of a private part of LangGraph or LangChain
"""
