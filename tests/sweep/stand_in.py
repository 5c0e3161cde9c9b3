"""A scripted `vllm`. The batch width sets its speed, and $FAULT what goes wrong with a wide one."""

import itertools
import json
import os
import re
import subprocess
import sys
import time
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

options = dict(itertools.pairwise(sys.argv))
fault = os.environ.get("FAULT")
with open(os.environ["PIDS"], "a") as pids:
    print(os.getpid(), file=pids)

if sys.argv[1] == "serve":
    is_wide = re.search("max-num-seqs: (8|16)", Path(options["--config"]).read_text())
    worker = subprocess.Popen(["sh", "-c", 'echo $$ >>"$PIDS"; trap "" TERM; exec sleep 300'])
    if fault == "broken input" or (is_wide and fault == "crash"):
        sys.exit("ValueError: No available memory for the cache blocks.")
    if is_wide and fault == "leak":
        sys.exit("RuntimeError: cannot reach redis://cache:hunter2@db with api_key=hunter3")
    if is_wide and fault == "hang":
        print("hanging", flush=True)
        time.sleep(300)

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(b"400" if is_wide else b"100")

    HTTPServer((options["--host"], int(options["--port"])), Handler).serve_forever()

speed = float(build_opener(ProxyHandler({})).open(options["--base-url"]).read())
fails = speed > 100 and fault == "failed requests"
if speed > 100 and fault == "hung load":
    time.sleep(300)
latency = 0 if fails else 1000 * int(options["--max-concurrency"]) / speed
result = {
    "completed": 0 if fails else int(options["--num-prompts"]),
    "output_throughput": speed,
    "request_throughput": 1,
    "request_goodput": speed / 400 if "--goodput" in options else None,
    "p99_ttft_ms": latency,
    "p99_tpot_ms": latency,
}
Path(options["--result-filename"]).write_text(json.dumps(result))
