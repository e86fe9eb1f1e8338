"""An inspect-ai task with a tool. It takes the model's name, and prints what came of the run."""

import json
import sys

import inspect_ai
from inspect_ai.dataset import Sample
from inspect_ai.scorer import includes
from inspect_ai.solver import generate, use_tools
from inspect_ai.tool import tool


@tool
def add():
    async def execute(x: int, y: int):
        """Adds.

        Args:
            x: One.
            y: Two.
        """
        return x + y

    return execute


task = inspect_ai.Task(
    [Sample("What is 40 + 2?", target="42")], solver=[use_tools(add()), generate()], scorer=includes()
)
[log] = inspect_ai.eval(task, model=sys.argv[1], display="none", max_retries=0)
if log.error:
    sys.exit(log.error.message)
replies = [message.text for message in log.samples[0].messages if message.role == "tool"]
print(
    json.dumps({"status": log.status, "accuracy": log.results.scores[0].metrics["accuracy"].value, "replies": replies})
)
