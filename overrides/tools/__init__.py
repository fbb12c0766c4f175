"""
The parts of the agent tools that need neither LangChain nor LangGraph.

    paid_tool     a paid method, its options and its arguments (schema, validation, attachments)
    decision      the rule for replays
    messages      what the model is told
    records       what is stored about a generation and a call
    list_models   helps the chat model to choose a Sume model
    waiting       what the ledger holds for parked (paused) threads
"""
