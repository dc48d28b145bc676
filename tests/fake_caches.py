"""The providers' prompt caches, as their documentation describes them. Four characters are one token.

A prompt is a list of blocks in the order that the provider reads them, each with whether it is marked.
"""

import hashlib
import json
from itertools import accumulate

MARKS = ("cache_control", "prompt_cache_breakpoint")


def bare(item):
    if isinstance(item, dict):
        return {key: bare(each) for key, each in item.items() if key not in MARKS}
    return [bare(each) for each in item] if isinstance(item, list | tuple) else item


def blocks_of(*items):
    """Each part of each message as a block. Plain text and a list of one text part are the same."""
    blocks = []
    for item in items:
        field = next((name for name in ("content", "output") if item.get(name)), None)
        parts = item[field] if field else []
        about = {key: value for key, value in item.items() if key != field}
        for part in [{"text": parts}] if isinstance(parts, str) else parts or [{}]:
            is_marked = any(mark in part for mark in MARKS)
            blocks.append((bare([about, part.get("text") or part]), is_marked))
    return blocks


class Cache:
    minimum = 1024

    def __init__(self):
        self.entries = set()

    def meter(self, blocks, uncached=""):
        """The prompt's tokens: all, those read from the cache, and those written to it."""
        texts = [json.dumps(block, sort_keys=True) for block, _ in blocks]
        sizes = list(accumulate(len(text) // 4 for text in texts))
        prefixes = list(accumulate(texts, lambda a, b: hashlib.sha256((a + b).encode()).hexdigest()))
        looked_up, stored = self.places([index for index, (_, marked) in enumerate(blocks) if marked], blocks)
        read = max((sizes[index] for index in looked_up if prefixes[index] in self.entries), default=0)
        stored = [index for index in stored if sizes[index] >= self.minimum]
        self.entries.update(prefixes[index] for index in stored)
        written = max([sizes[index] - read for index in stored] + [0])
        return sizes[-1] + len(uncached) // 4, *self.billed(read, written)

    def billed(self, read, written):
        return read, written


class ClaudeCache(Cache):
    """Writes only at a mark, and looks 20 blocks back from each."""

    def places(self, marks, blocks):
        return [index for mark in marks for index in range(max(mark - 19, 0), mark + 1)], marks


class BreakpointCache(Cache):
    """GPT-5.6 and later: matches only at a breakpoint. It writes at the prompt's end and three others."""

    def places(self, marks, blocks):
        end = len(blocks) - 1
        return [*marks, end][-80:], [*marks[-3:], end]


class PrefixCache(Cache):
    """Any prefix that it has seen, in steps of some tokens, with no charge for writing."""

    def __init__(self, minimum=1024, step=128):
        super().__init__()
        self.minimum, self.step = minimum, step

    def places(self, marks, blocks):
        return range(len(blocks)), range(len(blocks))

    def billed(self, read, written):
        return read - read % self.step, 0


def is_recent_gpt(name):
    return any(each in name for each in ("gpt-5.6", "gpt-6", "azure/recent"))


def cache_for(name):
    if "anthropic" in name or "claude" in name:
        return ClaudeCache()
    if is_recent_gpt(name):
        return BreakpointCache()
    return (
        PrefixCache(4096)
        if "gemini" in name
        else PrefixCache(64, 64)
        if "deepseek" in name
        else PrefixCache()
    )
