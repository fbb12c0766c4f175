"""
Paid calls as LangGraph tools. One tool call goes through, in order:

    tools → offer (arguments, validation, branch, takes) → approval → actions → replies

The money logic is all in the tool. `node` and `middleware` only ask for a step's approvals at once.
"""
