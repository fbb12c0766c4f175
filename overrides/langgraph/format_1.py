"""
Finds purchases in threads whose marks and purchase lists have format 1, or that have none.

Such a list is for one tool, one input of the model and one set of earlier results. Its name is a
digest of those, so nothing here may change. A subagent inherited no business id and no label then.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING

from langchain_core.messages import BaseMessage, SystemMessage, ToolMessage

from ..ledger.store import Document
from ..tools.paid_tool import Terms
from ..tools.records import Entry, digest
from .request import Conversation, is_summary, optional_name, read_mark, records_in

if TYPE_CHECKING:
    from .context import GraphContext


def input_digests(
    model_input: Sequence[BaseMessage], conversation: Conversation
) -> tuple[list[str], str]:
    """
    Return the digests that name this input in the lists, and in their records.

    They cover every message that was unmarked or edited. Some graphs marked all tool results and
    some only ours, so there can be two names.
    """
    content = partial(conversation.digest, is_exact=True)
    messages = [message for message in model_input if not is_summary(message)]
    last = max((i for i, m in enumerate(messages) if m.type == "human" and m.id), default=0)
    attempts = {conversation.messages[position].id for position in conversation.attempts[1:]}
    first = next((i for i, m in enumerate(messages) if m.id in attempts), last)

    def is_counted(position: int, message: BaseMessage, counts_results: bool) -> bool:
        if old := read_mark(message):
            return "content" in old and old["content"] != content(message)
        if isinstance(message, ToolMessage) and position > first:
            is_ours = message.artifact or (message.name or "").startswith("sume_")
            return counts_results and position > last and not is_ours
        return True

    contexts = []
    for counts_results in (True, False):
        counted = [(i, m) for i, m in enumerate(messages) if is_counted(i, m, counts_results)]
        now = [m for i, m in counted if i >= last or not m.id or isinstance(m, SystemMessage)]
        prompt = digest(list(dict.fromkeys(map(content, now))))
        contexts.append(digest(list(dict.fromkeys(content(m) for _, m in counted)), prompt))
    return list(dict.fromkeys(contexts)), prompt


def older_terms(context: GraphContext, terms: Terms) -> Terms:
    business_id, label = _scope(context)
    return terms._replace(business_id=business_id or terms.business_id, label=label)


def list_names(context: GraphContext, tools: Collection[str]) -> set[str]:
    """Return the names of the lists that may hold this request's purchases."""
    mark, branch, scope = context.mark, context.branch, _scope(context)
    if not mark:
        return set()
    request = digest(scope, context.request["id"], mark.get("prompt"))
    same = [r for r in branch.records.values() if r.get("request") == request]
    same += records_in(context.conversation.first_answer)
    earlier = {key for key, r in branch.records.items() if key and r.get("turn") != branch.turn}
    keys = sorted(earlier - {r["key"] for r in same})
    inputs = mark["context"] if mark["v"] > 1 else [mark["context"]]
    names = {digest((scope, t, keys, branch.first_take), each) for t in tools for each in inputs}
    return names | {r["purchase_list"] for r in same if "purchase_list" in r}


def entries(
    context: GraphContext, lists: Mapping[str, Document], tools: Collection[str], mine: Entry
) -> Iterator[Entry]:
    """Yield the lists' purchases as entries like `mine`, once for each tool: a list names none."""
    # A subagent's brief stood for the request. In a new run, only an id shows that it is the same.
    is_new_brief = context.place.is_new_input and context.conversation.is_brief
    for old in (purchase for name in sorted(lists) for purchase in lists[name]["purchases"]):
        if not is_new_brief or (old["request_id"] and mine["request"]["id"]):
            entry = unheld(mine, old["key"]) | {"take": old["take"], "arguments": old["arguments"]}
            entry["request"] = mine["request"] | {"id": old["request_id"]}
            yield from (entry | {"tool": tool} for tool in tools)


def unheld(mine: Entry, key: str) -> Entry:
    """Return an entry for a purchase that is like `mine`, and that no call is known to hold."""
    entry = mine | {"key": key, "wording": key, "slot": digest(key)}
    return entry | {"holder": "", "path": [], "callers": []}


def _scope(context: GraphContext) -> tuple[str | None, str | None]:
    own = context.fields.get("business_id") or context.conversation.setting("thread_id")
    label = context.fields.get("sume_take")
    return optional_name(own, "business_id"), optional_name(label, "sume_take")
