"""`make llama`: text, a tool call and an overflow through an agent, against a real llama.cpp server.

It needs micromamba, about 2 GB in `.cache/llama`, and two files that lie outside the repository:
`to_gguf.py`, which converts the model, and `tools.jinja`, a chat template with tool calls.
The model is tiny, so this checks the wire and not the answers.
"""

import argparse
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import requests

from bonnie import Bonnie, Model
from bonnie.testing import ScriptedModel, call

ROOT = Path(__file__).parents[2]
CACHE = ROOT / ".cache" / "llama"
SERVER, TOOLS, WEIGHTS = CACHE / "server" / "bin", CACHE / "tools" / "bin", CACHE / "q8.gguf"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODEL_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
WEATHER = {"Rome": "sunny", "Oslo": "snowing", "Lima": "cloudy"}


def run(*command):
    subprocess.run(command, check=True, stdout=sys.stderr)


def install(recipe):
    if not (SERVER / "llama-server").exists():
        if not shutil.which("micromamba"):
            sys.exit("micromamba is needed to install llama.cpp. Put it on the PATH.")
        run("micromamba", "create", "-qy", "-p", SERVER.parent, "-c", "conda-forge", "llama.cpp=*=cpu*")
    if not WEIGHTS.exists():
        run(sys.executable, "-m", "venv", TOOLS.parent)
        run(TOOLS / "pip", "install", "-q", "huggingface_hub", "gguf", "numpy")
        run(TOOLS / "hf", "download", MODEL, *MODEL_FILES, "--local-dir", CACHE / "model")
        run(TOOLS / "python", recipe / "to_gguf.py", CACHE / "model", CACHE / "f16.gguf")
        run(SERVER / "llama-quantize", CACHE / "f16.gguf", CACHE / "partial.gguf", "Q8_0")
        (CACHE / "partial.gguf").rename(WEIGHTS)


@contextmanager
def llama_server(recipe):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--alias smollm2 --host 127.0.0.1 --port {port} -c 2048 -np 1 -t 1 --jinja".split()
    command = [SERVER / "llama-server", "-m", WEIGHTS, *flags, "--chat-template-file", recipe / "tools.jinja"]
    url = f"http://127.0.0.1:{port}"
    with (CACHE / "server.log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as server:
        try:
            while not is_ready(url):
                if server.poll() is not None:
                    sys.exit(f"llama-server ended. See {log.name}.")
                time.sleep(0.1)
            yield url
        finally:
            server.terminate()


def is_ready(url):
    with suppress(requests.ConnectionError):
        return requests.get(f"{url}/health", timeout=30).ok
    return False


@contextmanager
def agent_with(model, journal, *tools):
    agent = Bonnie(model=model, tools=tools, human_input=False, journal=journal)
    try:
        yield agent
    finally:
        agent.stop()


def check(model, journal):
    asked = []

    def get_weather(city: str) -> str:
        """Get the weather in a city"""
        asked.append(city)
        return WEATHER.get(city, "raining")

    with agent_with(model, journal) as agent:
        answer = agent.at("text").send("What is the capital of France?")
    print(f"{model.name}: text {answer.response!r}, {answer.usage}")
    assert answer.response and answer.usage.output_tokens

    # It calls a tool only after examples, which a scripted model puts in the history.
    for city, weather in WEATHER.items():
        script = ScriptedModel(call("get_weather", city=city), f"It is {weather} in {city}.")
        with agent_with(script, journal, get_weather) as agent:
            agent.at("tool").send(f"What is the weather in {city}?")
    asked.clear()
    with agent_with(model, journal, get_weather) as agent:
        answer = agent.at("tool").send("What is the weather in Paris?")
    print(f"{model.name}: called get_weather for {asked}, then said {answer.response!r}, {answer.usage}")
    assert asked == ["Paris"] and answer.response
    assert answer.usage.cache_read_tokens

    # No `context_tokens` is set, so only the server's own refusal can lead to the summary.
    with agent_with(ScriptedModel("Rain fell on the town. " * 500), journal) as agent:
        agent.at("long").send("Tell me a story.")
    with agent_with(model, journal) as agent:
        answer = agent.at("long").send("What is the capital of France?")
    print(f"{model.name}: after an overflow, {answer.response!r}, {answer.usage}")
    assert answer.response


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", type=Path, default=ROOT.parent / "shared" / "samples" / "model")
    recipe = parser.parse_args().recipe
    if missing := [name for name in ("to_gguf.py", "tools.jinja") if not (recipe / name).exists()]:
        sys.exit(
            f"Nothing was checked: {recipe} lacks {' and '.join(missing)}. Name their folder with --recipe."
        )
    install(recipe)
    with llama_server(recipe) as url:
        settings = {"api_key": "unused", "max_tokens": 60, "options": {"temperature": 0}}
        for name, base_url in (("llamacpp", f"{url}/v1"), ("anthropic", url), ("openai", f"{url}/v1")):
            with tempfile.TemporaryDirectory() as journal:
                check(Model(f"{name}/smollm2", base_url=base_url, **settings), journal)


if __name__ == "__main__":
    main()
