"""
Paid methods as tools for a chat model. Nothing here imports LangChain or LangGraph.

`execute.generate` runs one tool call, in these steps:

    paid_tool   check the arguments (schema, validation, attachments)
    replays     look in the ledger for an earlier purchase that answers it (decision)
    approval    check the price, and ask a person if it is high
    execute     buy, and wait
    messages    tell the model, and keep a record (records)

`list_models` helps the chat model to choose a Sume model. `waiting` supports `wait="interrupt"`.
"""
