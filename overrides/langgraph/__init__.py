"""
Connects the paid tools in `..tools` to LangGraph and LangChain.

    tools, tool        make the LangChain tools
    context            reads a graph's state for them
    interrupts         asks for their approvals
    model, marks       mark what the model wrote, so that a reworded replay can be recognised
    node, middleware   run a whole step, in a hand-built graph or in an agent
    callbacks          see what a model or a tool really received
    state              the state channels
    wait, wait_hooks   park (pause) a graph until its jobs have ended
    resumer*           resume parked threads, from a webhook or a timer
    _compat            every use of a private part of LangGraph or LangChain
"""
