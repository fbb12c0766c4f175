"""A paid tool for a chat model. Nothing here imports LangChain or LangGraph."""
