"""Runs a command where there is only loopback, and fails it if it calls on a cloud's own host.

Start this under `unshare --net --mount`.
"""

import os
import select
import socket
import subprocess
import sys
import tempfile

HOSTS = [
    *("localhost", socket.gethostname(), "storage.googleapis.com", "prod.blob.core.windows.net"),
    *(
        f"{bucket}s3{region}.amazonaws.com"
        for bucket in ("", "prod.")
        for region in ("", ".us-east-1", ".eu-west-1")
    ),
]

assert [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))] == []
subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
with tempfile.NamedTemporaryFile("w") as hosts:
    hosts.writelines(f"127.0.0.1 {name}\n" for name in HOSTS)
    hosts.flush()
    subprocess.run(["mount", "--bind", hosts.name, "/etc/hosts"], check=True)
    clouds = [socket.create_server(("127.0.0.1", port)) for port in (80, 443)]
    environ = {k: v for k, v in os.environ.items() if not k.startswith(("AWS_", "PYTEST_"))}
    environ |= {"AWS_EC2_METADATA_DISABLED": "true", "TFENV_TEST_HAS_ONLY_LOOPBACK": "1"}
    # A client that looks for keys on a metadata server finds that listener too.
    environ |= {f"GCE_METADATA_{name}": "127.0.0.1" for name in ("HOST", "IP", "ROOT")}
    environ |= dict.fromkeys(["AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"], "http://127.0.0.1")
    with subprocess.Popen(sys.argv[1:], env=environ) as command:
        while command.poll() is None:
            if select.select(clouds, [], [], 0.1)[0]:
                command.kill()
                sys.exit("A client has called on a cloud's own host")
sys.exit(command.returncode)
