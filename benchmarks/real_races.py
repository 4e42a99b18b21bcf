"""Races reported in public packages: `python -m benchmarks.real_races TOOL NAME SEED`.

It searches whichever release is on the path, and prints the outcome as JSON. Each case makes fresh
state, and returns the threads' functions and a check of what they did.
"""

import importlib
import json
import sys
import threading
import time


def sqlparse(module):
    """The shared lexer is published before it has its keywords."""
    for name in ("_default_intance", "_default_instance"):  # The old release misspells it.
        setattr(module.lexer.Lexer, name, None)
    kinds = []

    def parse():
        kinds.append(module.parse("select 1")[0].get_type())

    return [parse, parse], lambda: kinds == ["SELECT"] * 2


def paho(module):
    """Two messages get one id, so one of them is never acknowledged."""
    client, ids = module.Client("bench"), set()

    def publish():
        ids.add(client.publish("topic", b"", qos=1).mid)  # The client is not connected.

    return [publish, publish], lambda: len(ids) == 2


def pyparsing(module):
    """A parse that begins clears the cache from which another is evicting."""
    module.ParserElement.enable_packrat(1, force=True)
    grammar = module.Word("ab") + module.Word("12")
    grammar.parse_string("a 1")

    def parse():
        grammar.parse_string("a 1")

    return [parse, parse], lambda: True


def jmespath(module):
    """Three threads find the cache full, and the last must evict more entries than are left."""
    parser = module.parser.Parser
    parser._MAX_SIZE = 8
    parser.purge()
    for number in range(8):
        module.compile(f"old{number}")
    return [lambda name=name: module.compile(name) for name in "abc"], lambda: True


def ua_parser(module):
    """Two threads evict the same entry."""
    module._PARSE_CACHE.clear()
    module._PARSE_CACHE.update(dict.fromkeys(range(module.MAX_CACHE_SIZE)))
    return [lambda name=name: module.ParseOS(name) for name in ("Windows", "Linux")], lambda: True


# Each case has the module that it takes, and where threads must be able to switch.
CASES = {
    "sqlparse": (sqlparse, "sqlparse", "lines"),
    "paho-mqtt": (paho, "paho.mqtt.client", "lines"),
    "pyparsing": (pyparsing, "pyparsing", "opcodes"),
    "jmespath": (jmespath, "jmespath", "lines"),
    "ua-parser": (ua_parser, "ua_parser.user_agent_parser", "opcodes"),
}
MOST_RUNS = 3000
FRONTRUNS_SECONDS = 60


def with_tfenv(set_up, package, preempt, seed):
    from tfenv.testing import ScheduleFailure, explore

    def body(env):
        functions, check = set_up()
        threads = [threading.Thread(target=function) for function in functions]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert check()

    start = time.perf_counter()
    try:
        done = explore(body, runs=MOST_RUNS, seed=seed, preempt=preempt, packages=[package])
    except ScheduleFailure as failure:
        runs = int(failure.__notes__[-1].split()[3])
        return {"found": True, "runs": runs, "seconds": time.perf_counter() - start}
    return {"found": False, "runs": done.runs, "seconds": time.perf_counter() - start}


def with_frontrun(set_up, package, preempt, seed):
    import frontrun

    def work(state, number):
        # An exception would end frontrun's search without its count of runs.
        try:
            state[0][number]()
        except Exception as error:
            raised.append(error)

    raised = []
    workers = [lambda state, n=n: work(state, n) for n in range(len(set_up()[0]))]
    start = time.perf_counter()
    result = frontrun.explore(
        set_up,
        workers,
        lambda state: not raised and state[1](),
        trace_packages=[package, f"{package}.*"],
        detect_io=False,
        max_executions=MOST_RUNS,
        total_timeout=FRONTRUNS_SECONDS,
        reproduce_on_failure=0,
    )
    found = result.property_holds is False
    return {"found": found, "runs": result.num_explored, "seconds": time.perf_counter() - start}


if __name__ == "__main__":
    tool, name, seed = sys.argv[1:]
    case, module_name, preempt = CASES[name]
    if tool == "frontrun":  # Its pytest plugin does this, so that locks made at import are its own.
        importlib.import_module("frontrun._cooperative").patch_locks()
    module = importlib.import_module(module_name)
    search = {"tfenv": with_tfenv, "frontrun": with_frontrun}[tool]
    print(json.dumps(search(lambda: case(module), module_name.split(".")[0], preempt, int(seed))))
