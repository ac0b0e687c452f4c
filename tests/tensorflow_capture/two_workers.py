"""Runs `opscope ARGUMENTS` as both workers of a cluster on loopback, forked so that they import nothing again."""

import json
import os
import runpy
import socket
import sys

listeners = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
cluster = {"worker": [f"127.0.0.1:{listener.getsockname()[1]}" for listener in listeners]}
for listener in listeners:
    listener.close()
workers = []
for index in range(2):
    if not (worker := os.fork()):
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        runpy.run_module("opscope", run_name="__main__")
        sys.exit()
    workers.append(worker)
print(json.dumps([os.waitstatus_to_exitcode(os.waitpid(worker, 0)[1]) for worker in workers]))
