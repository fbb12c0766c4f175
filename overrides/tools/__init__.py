"""
Paid methods as tools for a chat model. Nothing here imports LangChain or LangGraph.

`execute.generate` runs one tool call, in these steps:

    paid_tool   check the arguments (schema, validation) and choose the take (repeats)
    replays     use an earlier purchase instead, if the model reworded its call (matching)
    approval    check the price, and ask a person if it is high
    execute     buy, and wait
    messages    tell the model, and keep a record (records)

`host` describes what these steps need from the framework that runs the tool. `list_models` helps
the chat model to choose a Sume model. The `waiting*` modules support `wait="interrupt"`.
"""
