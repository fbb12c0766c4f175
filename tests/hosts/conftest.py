from tests.langgraph.conftest import blank_chat, client, make_chat, way

__all__ = ["blank_chat", "client", "make_chat", "way"]
