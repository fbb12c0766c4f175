"""
Replays an agent whose prompt is written by a real language model, with reuse on and off.

The model is too small to make reliable tool calls. So it writes only the prompt, with sampling
on, and a script puts that prompt into the call. Sume is the fake. The model runs on one CPU thread.
"""

import argparse
import sys
from typing import NamedTuple

import torch
from langchain.agents import create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langgraph.checkpoint.memory import InMemorySaver
from transformers import AutoModelForCausalLM, AutoTokenizer

from sume_client.langgraph import SumeMiddleware
from sume_client.overrides.demo.model import ScriptedModel, tool_call
from sume_client.testing import FakeSume

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPERATURES = (0.2, 0.7)
REQUEST = "Write a one-sentence prompt for a video teaser about our spring clothing line."
THREAD = {"configurable": {"thread_id": "order-1"}}


class Writer:
    def __init__(self):
        self._tokenizer = AutoTokenizer.from_pretrained(MODEL)
        self._model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)

    def write(self, request, temperature):
        inputs = self._tokenizer.apply_chat_template(
            [{"role": "user", "content": request}],
            add_generation_prompt=True,
            return_dict=True,
            return_tensors="pt",
        )
        [tokens] = self._model.generate(
            **inputs, do_sample=True, temperature=temperature, max_new_tokens=40
        )
        new_tokens = tokens[inputs["input_ids"].shape[1] :]
        return self._tokenizer.decode(new_tokens, skip_special_tokens=True).strip()


class Trial(NamedTuple):
    #: The first run's prompt, and then each replay's.
    prompts: list
    charges: int
    #: How many replays got the first run's result.
    same_results: int


def run_trial(writer, temperature, on_reword, replays):
    def reply(messages):
        if isinstance(messages[-1], ToolMessage):
            return AIMessage("Done.")
        prompts.append(writer.write(messages[-1].text, temperature))
        call = tool_call("sume_agent_completion", instruction=prompts[-1])
        return AIMessage("", tool_calls=[call])

    torch.manual_seed(0)  # Reuse on and reuse off then get the same prompts.
    prompts, fake = [], FakeSume()
    with fake.client() as sume:
        middleware = SumeMiddleware(sume, generation_spend_cap_usd=2, on_reword=on_reword)
        agent = create_agent(
            ScriptedModel(script=reply), middleware=[middleware], checkpointer=InMemorySaver()
        )
        agent.invoke({"messages": [("user", REQUEST)]}, THREAD)
        start = [s for s in agent.get_state_history(THREAD) if "model" in s.next][-1]
        states = [agent.invoke(None, start.config) for _ in range(replays)]
    same_results = sum(fake.charges[0].id in state["messages"][-2].text for state in states)
    return Trial(prompts, len(fake.charges), same_results)


def main():
    """Print a table. Return 1 if a replay was bought with reuse on, or the model never reworded."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replays", type=int, default=20)
    replays = parser.parse_args().replays
    torch.set_num_threads(1)
    writer, examples, is_right = Writer(), [], True
    print(f"{MODEL}: one run and {replays} replays from before the model.\n")
    print(
        "| Temperature | Replays in other words than the first run | Different prompts "
        '| Charges, `on_reword="reuse"` | Charges, `on_reword="buy"` |\n|---|---|---|---|---|'
    )
    for temperature in TEMPERATURES:
        reuse, buy = (run_trial(writer, temperature, mode, replays) for mode in ("reuse", "buy"))
        first, *later = reuse.prompts
        reworded = [prompt for prompt in later if prompt != first]
        counts = [len(set(reuse.prompts)), reuse.charges, buy.charges]
        cells = [temperature, f"{len(reworded)} of {replays}", *counts]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
        examples += [f"At {temperature}: {prompt!r}" for prompt in (first, *reworded[:1])]
        is_right &= bool(reworded) and (reuse.charges, reuse.same_results) == (1, replays)
    print("", *examples, sep="\n")
    return 0 if is_right else 1


if __name__ == "__main__":
    sys.exit(main())
