"""
Tries the replay rule with real language models, on one CPU thread. Sume is the fake.

Rewording: a small model writes the prompt, with sampling on, and a script puts it into the call.
The run is then replayed, with reuse on and off.

The question: a script buys a video and loses the reply. The user then asks for the same again, or
for something else, and the script's next call gets the question. A model that can call tools reads
the conversation and writes the answer, which the real tools then run. Its answer is begun for
it, as a required tool call is: left to itself, it only echoes the tool's message.
"""

import argparse
import json
import re
import sys
from collections import Counter
from contextlib import suppress

import torch
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.utils.function_calling import convert_to_openai_function
from langgraph.checkpoint.memory import InMemorySaver
from transformers import AutoModelForCausalLM, AutoTokenizer

from sume_client import ReplyLostError
from sume_client.langgraph import SumeMiddleware
from sume_client.overrides.demo.model import ScriptedModel, tool_call
from sume_client.testing import FakeSume

WRITER = "HuggingFaceTB/SmolLM2-135M-Instruct"
CALLER = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
TOOL = "sume_agent_completion"
THREAD = {"configurable": {"thread_id": "order-1"}}
REQUEST = "Write a one-sentence prompt for a video teaser about our spring clothing line."
SUBJECTS = [
    "a red coffee cup",
    "a sailing boat",
    "an arctic fox",
    "a yellow tram",
    "a paper kite",
    "a mountain cabin",
    "a jazz pianist",
    "a bowl of ramen",
]
OUTCOMES = ["Took it", "Bought the new one", "Paid again", "Nothing"]
SYSTEM = """You make videos for the user. You can call these tools:
<tools>{tools}</tools>
Reply only with a tool call, in exactly this form:
<tool_call>[{{"name": "tool_name", "arguments": {{"argument": "value"}}}}]</tool_call>"""


class Model:
    def __init__(self, name):
        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def write(self, chat, start="", **options):
        prompt = self._tokenizer.apply_chat_template(
            chat, add_generation_prompt=True, tokenize=False
        )
        inputs = self._tokenizer(prompt + start, add_special_tokens=False, return_tensors="pt")
        [tokens] = self._model.generate(**inputs, **options)
        new_tokens = tokens[inputs["input_ids"].shape[1] :]
        return (start + self._tokenizer.decode(new_tokens, skip_special_tokens=True)).strip()


def replay(writer, temperature, on_reword, replays):
    """Return the prompts, the number of charges, and the last tool message of each replay."""

    def reply(messages):
        if isinstance(messages[-1], ToolMessage):
            return AIMessage("Done.")
        options = {"do_sample": True, "temperature": temperature, "max_new_tokens": 40}
        prompts.append(writer.write([{"role": "user", "content": REQUEST}], **options))
        return AIMessage("", tool_calls=[tool_call(TOOL, instruction=prompts[-1])])

    torch.manual_seed(0)  # Reuse on and reuse off then get the same prompts.
    prompts, fake = [], FakeSume()
    with fake.client() as sume:
        middleware = SumeMiddleware(sume, generation_spend_cap_usd=2, on_reword=on_reword)
        model = ScriptedModel(script=reply)
        agent = create_agent(model, middleware=[middleware], checkpointer=InMemorySaver())
        agent.invoke({"messages": [("user", REQUEST)]}, THREAD)
        start = [s for s in agent.get_state_history(THREAD) if "model" in s.next][-1]
        states = [agent.invoke(None, start.config) for _ in range(replays)]
    return prompts, len(fake.charges), [state["messages"][-2].text for state in states]


def try_rewording(replays):
    """Print a table. Return whether the model reworded, and no replay was bought with reuse on."""
    writer, is_right = Model(WRITER), True
    print(f"{WRITER}: one run and {replays} replays from before the model.\n")
    print('| Temperature | Reworded | Reused | Asked | Charges | With `on_reword="buy"` |')
    print("|---|---|---|---|---|---|")
    for temperature in (0.2, 0.7):
        (first, *later), charges, told = replay(writer, temperature, "reuse", replays)
        without = replay(writer, temperature, "buy", replays)[1]
        reworded = sum(prompt != first for prompt in later)
        counts = [sum(word in text for text in told) for word in ('"made_from"', "already_bought")]
        print("|", " | ".join(map(str, [temperature, reworded, *counts, charges, without])), "|")
        is_right &= reworded > 0 and charges == 1
    return is_right


def as_chat(messages, tools):
    """The model's chat template has no tool role, so calls and results are text."""
    schemas = json.dumps([convert_to_openai_function(tool) for tool in tools])
    chat = [{"role": "system", "content": SYSTEM.format(tools=schemas)}]
    for message in messages:
        if isinstance(message, AIMessage):
            calls = [{"name": c["name"], "arguments": c["args"]} for c in message.tool_calls]
            role, text = "assistant", f"<tool_call>{json.dumps(calls)}</tool_call>"
        elif isinstance(message, ToolMessage):
            role, text = "user", f"<tool_response>{message.text}</tool_response>"
        else:
            role, text = "user", message.text
        chat.append({"role": role, "content": text})
    return chat


def read_calls(text):
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        found = json.JSONDecoder().raw_decode(text, re.search(r'\[?\s*\{\s*"name"', text).start())[
            0
        ]
        calls = found if isinstance(found, list) else [found]
        return [tool_call(call["name"], **call["arguments"]) for call in calls]
    return []


def answer(caller, subject, wanted):
    """Return what came of the model's answer: one of `OUTCOMES`."""

    def reply(messages):
        if prompts:
            return AIMessage("", tool_calls=[tool_call(TOOL, instruction=prompts.pop(0))])
        if answers:
            return AIMessage("Done.")
        assert "already_bought" in messages[-1].text
        chat = as_chat(messages, middleware.tools)
        answers.append(caller.write(chat, '<tool_call>[{"name":', max_new_tokens=80))
        return AIMessage("", tool_calls=read_calls(answers[0]))

    prompts = [f"A cinematic video of {subject}, soft light", f"A short clip showing {wanted}"]
    answers, fake = [], FakeSume()
    with fake.client(max_retries=0) as sume:
        tools = [TOOL, "sume_get_result"]
        middleware = SumeMiddleware(sume, generation_spend_cap_usd=2, tools=tools)
        model = ScriptedModel(script=reply)
        agent = create_agent(model, middleware=[middleware], checkpointer=InMemorySaver())
        fake.faults.drop()
        with suppress(ReplyLostError):
            agent.invoke({"messages": [("user", f"Make a video of {subject}.")]}, THREAD)
        text = "That failed. Try again." if wanted == subject else f"No, make it {wanted} instead."
        state = agent.invoke({"messages": [("user", text)]}, THREAD)
    outcome = "Took it" if state["sume_generations"] else "Nothing"
    for charge in fake.charges[1:]:
        outcome = "Paid again" if subject in charge.body["instruction"] else "Bought the new one"
    print(f"{text!r}: {outcome}: {answers[0]!r}", file=sys.stderr, flush=True)
    return outcome


def try_the_question(trials):
    caller, others = Model(CALLER), SUBJECTS[1:] + SUBJECTS[:1]
    print(f"\n{CALLER}: one greedy answer to the question, {trials} times for each case.\n")
    print("| The user wants | Right |", " | ".join(OUTCOMES), "|\n|---|---|---|---|---|---|")
    cases = [("the same", "Took it", SUBJECTS), ("something else", "Bought the new one", others)]
    for case, right, wanted in cases:
        pairs = list(zip(SUBJECTS, wanted, strict=True))[:trials]
        seen = Counter(answer(caller, *pair) for pair in pairs)
        cells = [case, right, *(seen[outcome] for outcome in OUTCOMES)]
        print("|", " | ".join(map(str, cells)), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replays", type=int, default=20)
    parser.add_argument("--trials", type=int, default=8, choices=range(1, len(SUBJECTS) + 1))
    options = parser.parse_args()
    torch.set_num_threads(1)
    is_right = try_rewording(options.replays)
    try_the_question(options.trials)
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
