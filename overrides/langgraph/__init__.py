"""
Connects the paid tools in `..tools` to LangGraph and LangChain.

    tools, middleware   make the tools, and run a step in a hand-built graph or in an agent
    state               our channels, and what the tools read in a graph's state
    request, model      find what a person asked for, and mark what the model wrote
    interrupts          asks for approvals
    wait, resumer       park (pause) a graph until its jobs have ended, and resume it
    _compat             every use of a private part of LangGraph or LangChain
"""
