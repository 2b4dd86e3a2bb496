"""Imports the modules that its arguments name, then forks a child for each request.

A request is a line of JSON on the standard input, and its answer a line on the standard output.
support/processes.py is the other side.
"""

import gc
import importlib
import json
import os
import runpy
import sys
import types


def serve(requests, answers):
    """Returns only in a child, with the request that it was forked for."""
    for line in requests:
        request = json.loads(line)
        if "poll" in request:
            ended, status = os.waitpid(request["poll"], os.WNOHANG)
            answer = os.waitstatus_to_exitcode(status) if ended else None
        else:
            # A child would inherit another thread's locks, with nobody to release them.
            assert len(os.listdir("/proc/self/task")) == 1, f"{sys.argv[1:]} start a thread"
            answer = os.fork()
            if answer == 0:
                return request
        print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)


def take_surroundings(request):
    """Give this child what a new process would have been started with."""
    for descriptor, name in enumerate([os.devnull, request["stdout"], request["stderr"]]):
        with open(name, "ab" if descriptor else "rb") as file:
            os.dup2(file.fileno(), descriptor)
    os.chdir(request["cwd"])
    os.environ.update(request["environment"])
    for name in STARTED_WITH - request["environment"].keys():
        os.environ.pop(name, None)
    sys.path[1:1] = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))


def run_as_python(arguments):
    """Run `-c CODE ...` or `SCRIPT ...`."""
    if arguments[0] == "-c":
        sys.argv = ["-c", *arguments[2:]]
        sys.path[0] = ""
        main = sys.modules["__main__"] = types.ModuleType("__main__")
        exec(compile(arguments[1], "<string>", "exec"), vars(main))
    else:
        sys.argv = arguments
        sys.path[0] = os.path.dirname(arguments[0])
        runpy.run_path(arguments[0], run_name="__main__")


if __name__ == "__main__":
    STARTED_WITH = set(os.environ)
    sys.path[0] = os.devnull  # this folder's modules must not hide a library's
    with open(os.dup(1), "w") as answers:
        os.dup2(2, 1)  # what an import prints is no answer
        gc.disable()
        for module in sys.argv[1:]:
            importlib.import_module(module)
        sys.stdout.flush()
        gc.freeze()
        gc.enable()
        request = serve(sys.stdin, answers)
    take_surroundings(request)
    run_as_python(request["arguments"])
